"""The answer that `plan` and `train` give: a plan with its advice, or a refusal with its fixes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from launcher.errors import Refusal
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags
from launcher.parallel.plans import Choice, Plan
from launcher.planning.assembling import memory_refusal, plan_of
from launcher.planning.disk import disk_uses, disk_warnings
from launcher.planning.fixes import FixFinder
from launcher.planning.planner import Comparison, Planner
from launcher.recipe.compose import amended
from launcher.recipe.schema import Recipe
from launcher.utils.terminal import silenced
from launcher.utils.units import format_bytes, format_seconds


class Decision:
    """The planner's way in, for one recipe on one machine."""

    def __init__(self, planner: Planner, recipe: Recipe, hardware: Hardware, flags: HardwareFlags) -> None:
        self._planner, self._recipe, self._hardware, self._flags = planner, recipe, hardware, flags

    def compare_layouts(self) -> Comparison:
        """Set up the comparison of layouts. This raises the refusals that do not depend on memory."""
        with self._adding_fixes():
            return self._planner.compare(self._recipe, self._hardware)

    def plan(self, steps: int | None = None, force: bool = False, last: Choice | None = None) -> Plan:
        """Make the plan, or raise a refusal with its fixes. `last` is the choice of the checkpoint that is resumed."""
        comparison = self.compare_layouts()
        if last:
            comparison.keep(last)
        if not comparison.best.fits and not force:
            with self._adding_fixes():
                raise memory_refusal(comparison)
        plan = plan_of(comparison, steps)
        notes = (
            [] if comparison.best.fits else ["Warning: this is predicted not to fit, and runs only because of --force."]
        )
        with silenced():
            notes += self._better_split(plan)
        disk = disk_uses(plan, self._recipe, self._planner.spec)
        return replace(
            plan, disk=disk, notes=(*notes, *plan.notes, *disk_warnings(disk if self._hardware.is_real else ()))
        )

    def with_advice(self, plan: Plan) -> Plan:
        """Add what an adapter costs, and whether one device would do. This takes longer than the plan itself."""
        adapter, notes = self._planner.spec.adapter, []
        if adapter:
            layout = plan.layout
            copies = layout.devices // layout.shard // layout.pipeline
            state = sum(device.gradients_bytes + device.optimizer_bytes for device in plan.devices) / copies
            cost = format_bytes(4 * plan.trainable_parameters + state)
            notes.append(f"An adapter of rank {adapter.config.r} costs {cost}, with its gradients and optimizer state.")
        if adapter and self._hardware.nodes == 1 < len(plan.devices):
            one = replace(self._hardware, devices=self._hardware.devices[:1], host_bytes=None)
            finder = FixFinder(self._planner, self._recipe, one, self._flags)
            with silenced():
                fix = finder.on_this_hardware()
            if fix:
                notes.append(f"One {one.noun} would fit it {f'with {fix.words}' if fix.overrides else 'as it is'}.")
        return replace(plan, notes=(*notes, *plan.notes))

    def after_running_out(self, plan: Plan) -> str:
        """Say what to try next, when a device ran out of memory though the plan said that it would not."""
        devices = [
            replace(device, memory_bytes=min(device.memory_bytes, int(0.85 * planned.needed_bytes)))
            for device, planned in zip(self._hardware.devices, plan.devices, strict=True)
        ]
        smaller = replace(self._hardware, devices=tuple(devices))
        limit = f"--memory-limit {min(device.memory_bytes for device in devices) // 2**10}KiB"
        with silenced():
            fix = FixFinder(self._planner, self._recipe, smaller, self._flags).on_this_hardware()
        if not fix:
            return "No layout on these devices needs much less. Use more devices, or a smaller model."
        result = "which changes the result" if fix.changes_result else "with the same result"
        return f"Next, add: {f'{fix.words} {limit}'.strip()}  (needs {format_bytes(fix.needed_bytes)}, {result})"

    @contextmanager
    def _adding_fixes(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            with silenced():
                refusal.fixes = FixFinder(self._planner, self._recipe, self._hardware, self._flags).fixes()
            raise

    def _better_split(self, plan: Plan) -> list[str]:
        if self._recipe.strategy.device_map == "auto":
            return []
        free = amended(self._recipe, ["strategy.device_map=auto", f"strategy.stages={plan.layout.pipeline}"])
        best = self._planner.compare(free, self._hardware).best
        if best.seconds >= 0.98 * plan.step_seconds:
            return []
        sizes = ", ".join(str(len(best.choice.layers_of(stage))) for stage in range(plan.layout.pipeline))
        times = f"{format_seconds(best.seconds)} a step against {format_seconds(plan.step_seconds)}"
        return [f"A better split: strategy.device_map=auto gives {sizes} layers, and about {times}."]
