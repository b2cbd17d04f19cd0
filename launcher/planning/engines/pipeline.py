"""Planning for a pipeline.

Under the 1F1B schedule, stage `s` of `n` runs up to `n - s` micro-batches forward before its first backward pass, and
holds the saved activations of them all. Its peak is that of one micro-batch, plus what the others in flight have saved,
plus the schedule's send and receive buffers.
"""

from dataclasses import replace

from launcher.engines.pipeline import round_sizes
from launcher.hardware.devices import Hardware
from launcher.model.device_map import map_of
from launcher.model.spec import ModelSpec
from launcher.parallel.mesh import Layout, divisors
from launcher.parallel.plans import Plan
from launcher.planning.costs.parameter_counts import ParameterCounts
from launcher.planning.costs.stage import Timeline
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.engines.rules import EngineRules
from launcher.recipe.schema import Recipe, StrategySection


class PipelineMemory(EngineMemory):
    extra_groups = 2

    def training_peak(self, gradient_bytes: float) -> float:
        stages = self.choice.layout.pipeline
        hidden_bytes = self.activations.hidden_bytes
        received = 0 if self.is_first else hidden_bytes
        in_flight = min(stages - self.stage, self._largest_round)

        # Simulate a step's first micro-batch apart from later ones, because only its backward pass allocates the
        # gradients.
        first = Timeline(received)
        saved = self.run_micro_batch(first, keeps_gradients=True) + received
        peak = first.peak + saved * (in_flight - 1)
        if self.micro_batches > 1:
            later = Timeline(received + gradient_bytes)
            self.run_micro_batch(later, keeps_gradients=False)
            others_in_flight = in_flight - 1 if self.micro_batches > in_flight else in_flight - 2
            peak = max(peak, later.peak + saved * others_in_flight)

        # Allow for one tensor that is being sent: an output to the next stage, or a gradient to the previous stage.
        being_sent = hidden_bytes if stages > 1 else 0
        return self._buffer_bytes(for_previous_stage=1) + peak + being_sent

    def forward_peak(self) -> float:
        """Return the peak bytes of forward passes, including the pipeline schedule's send and receive buffers.

        No backward pass frees the stage's outputs, so they all stay allocated until `schedule.eval()` returns.
        """
        # Every stage but the first holds two extra tensors of hidden states. One is the stage's input, which is copied
        # out of a padded receive buffer and lives until the stage's forward pass ends. The other is the input of the
        # layer that is running.
        received = 0 if self.is_first else 2 * self.activations.hidden_bytes
        return self._buffer_bytes(for_previous_stage=1) + received + super().forward_peak()

    def update_peak(self, gradient_bytes: float) -> float:
        """Return the peak bytes of the optimizer's step, including the pipeline schedule's buffers.

        Those buffers, and the gradients that were sent to the previous stage, stay allocated until the next step.
        """
        return super().update_peak(gradient_bytes) + self._buffer_bytes(for_previous_stage=2)

    def kept_between_steps(self, gradient_bytes: float) -> float:
        return 0

    @property
    def _largest_round(self) -> int:
        return max(round_sizes(self.micro_batches, self.choice.layout.pipeline))

    def _buffer_bytes(self, for_previous_stage: int) -> int:
        """Return the bytes of the schedule's send and receive buffers on this stage.

        The schedule allocates buffers for all the micro-batches that it runs in one call. Each micro-batch has one
        buffer towards the next stage, and `for_previous_stage` buffers towards the previous stage. That number differs
        between training and evaluation, because evaluation sends no gradients back.
        """
        buffers = (0 if self.is_first else for_previous_stage) + (0 if self.is_last else 1)
        return self._largest_round * self.activations.hidden_bytes * buffers


class PipelineRules(EngineRules):
    memory = PipelineMemory

    def layouts(self, settings: StrategySection, hardware: Hardware, context_sizes: list[int]) -> list[Layout]:
        device_count = len(hardware.devices)
        if settings.context_parallel not in ("auto", 1) or (settings.name == "auto" and device_count == 1):
            return []
        if settings.stages != "auto":
            stage_counts = [settings.stages]
        elif settings.device_map == "auto" and device_count > 1:
            stage_counts = [stages for stages in reversed(divisors(device_count)) if stages > 1]
        else:
            # Use one stage per device. If the user gave `strategy.device_map`, that map is assumed to place layers on
            # every device. A user whose map has fewer devices must also set `strategy.stages`.
            stage_counts = [device_count]
        return [Layout(data=device_count // stages, pipeline=stages) for stages in stage_counts]

    def complete(self, plan: Plan, recipe: Recipe, spec: ModelSpec, counts: ParameterCounts) -> Plan:
        return replace(plan, device_map=map_of(plan.stage_boundaries, spec.meta_model(), spec.traits.flow))
