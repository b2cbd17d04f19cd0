"""The planner's entry point. It returns a plan, or raises a `Refusal` that lists changes that make the job fit."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from launcher.errors import Fix, Refusal
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags
from launcher.parallel.plans import Choice, Plan
from launcher.planning.assembling import memory_refusal, plan_of
from launcher.planning.disk import disk_uses, disk_warnings, teacher_disk_uses
from launcher.planning.fixes import FixFinder
from launcher.planning.larger_batches import larger_batch_note, larger_batches
from launcher.planning.planner import Comparison, Planner
from launcher.recipe.compose import amended
from launcher.recipe.schema import Recipe
from launcher.utils.terminal import silenced
from launcher.utils.threads import on_one_thread
from launcher.utils.units import format_bytes, format_seconds

# After an out-of-memory error, shardfit suggests a new plan. The new plan's predicted memory must be at most this
# fraction of the failed plan's predicted memory.
_SHARE_AFTER_RUNNING_OUT = 0.85
# Suggest `strategy.device_map=auto` only if it cuts the step time to below this fraction of the current step time.
_WORTH_ANOTHER_MAP = 0.98


class Decision:
    """Plans one recipe on one machine. Without `finds_fixes`, a refusal lists no fixes, and so comes much sooner."""

    def __init__(
        self, planner: Planner, recipe: Recipe, hardware: Hardware, flags: HardwareFlags, finds_fixes: bool = True
    ) -> None:
        self._planner = planner
        self._recipe = recipe
        self._hardware = hardware
        self._flags = flags
        self._finds_fixes = finds_fixes

    @on_one_thread()
    def compare_layouts(self) -> Comparison:
        """Return a `Comparison` of the allowed layouts, which is computed on first use.

        Raise `Refusal` if the job could not run with any amount of memory.
        """
        with self._adding_fixes():
            return self._planner.compare(self._recipe, self._hardware)

    @on_one_thread()
    def plan(
        self,
        steps: int | None = None,
        force: bool = False,
        last: Choice | None = None,
        finds_longest_context: bool = True,
    ) -> Plan:
        """Make the plan, or raise a refusal that lists changes that would make the job fit.

        With `force`, a job that does not fit gets the plan that comes closest to fitting. `last` holds the layout
        and memory settings of an earlier plan, such as a resumed checkpoint's. They are reused if the job still fits.

        With `finds_longest_context`, a second search finds the longest sequence that would fit, for the plan's
        `max_context`. That search is always skipped for an evaluation.
        """
        is_forward_only = self._planner.is_forward_only
        finds_longest_context = finds_longest_context and not is_forward_only
        comparison = self.compare_layouts()
        if last:
            comparison.keep(last)
        notes = []
        if not all(one.best.fits for one in (comparison, comparison.of_teacher) if one):
            if not force:
                with self._adding_fixes():
                    raise memory_refusal(comparison, finds_longest_context)
            notes.append("Warning: this is predicted not to fit, and runs only because of --force.")
        plan = plan_of(comparison, steps, finds_longest_context)
        with silenced():
            notes += self._better_split(plan)
        notes += plan.notes
        if self._planner.spec.traits.vision.towers and not (self._planner.workload or plan.images):
            notes.append("Assumed: the data has no images. To plan for images, add a limit: data.image_tokens=1024.")
        disk = disk_uses(plan, self._recipe, comparison.constraints.spec)
        if self._planner.teacher:
            disk = (*teacher_disk_uses(plan, self._planner.teacher.teacher), *disk)
        if self._hardware.is_real:
            notes += disk_warnings(disk)
        return replace(plan, disk=disk, notes=tuple(notes))

    @on_one_thread()
    def with_larger_batches(self, plan: Plan) -> Plan:
        """Add to the plan what a larger batch would gain, if the default batch size makes the job much slower."""
        with silenced():
            faster = larger_batches(self._planner, self.compare_layouts().constraints, plan)
        if not faster:
            return plan
        return replace(plan, larger_batches=faster, notes=(larger_batch_note(plan, faster), *plan.notes))

    def with_advice(self, plan: Plan) -> Plan:
        """For a job with an adapter, add notes to the plan: the adapter's memory, and whether one device would suffice.

        To find out whether one device would suffice, this runs the planner again for a single device.
        """
        adapter = self._planner.spec.adapter
        if not adapter:
            return plan
        layout = plan.layout
        replicas = layout.devices // layout.shard // layout.pipeline
        state_bytes = sum(device.gradients_bytes + device.optimizer_bytes for device in plan.devices) / replicas
        cost = format_bytes(4 * plan.trainable_parameters + state_bytes)
        notes = [f"An adapter of rank {adapter.config.r} costs {cost}, with its gradients and optimizer state."]
        if self._hardware.nodes == 1 and len(plan.devices) > 1:
            one_device = replace(self._hardware, devices=self._hardware.devices[:1], host_bytes=None)
            if fix := self._fix_on(one_device):
                how = f"with {fix.words}" if fix.overrides else "as it is"
                notes.append(f"One {one_device.noun} would fit it {how}.")
        return replace(plan, notes=(*notes, *plan.notes))

    def after_running_out(self, plan: Plan) -> str:
        """Return advice on what to try next, after a device ran out of memory although the plan predicted a fit."""
        devices = []
        for device, planned in zip(self._hardware.devices, plan.devices, strict=True):
            limit = int(_SHARE_AFTER_RUNNING_OUT * planned.needed_bytes)
            devices.append(replace(device, memory_bytes=min(device.memory_bytes, limit)))
        fix = self._fix_on(replace(self._hardware, devices=tuple(devices)))
        if not fix:
            return "No layout on these devices needs much less. Use more devices, or a smaller model."
        limit_flag = f"--memory-limit {min(device.memory_bytes for device in devices) // 2**10}KiB"
        words = f"{fix.words} {limit_flag}".strip()
        result = "which changes the result" if fix.changes_result else "with the same result"
        return f"Next, add: {words}  (needs {format_bytes(fix.needed_bytes)}, {result})"

    @on_one_thread()
    def _fix_on(self, hardware: Hardware) -> Fix | None:
        """Return the smallest change to the recipe that makes the job fit on `hardware`, or None if there is none.

        If the job already fits, the returned `Fix` has no overrides.
        """
        with silenced():
            return FixFinder(self._planner, self._recipe, hardware, self._flags).on_this_hardware()

    @contextmanager
    def _adding_fixes(self) -> Iterator[None]:
        """Catch a `Refusal` in the `with` block, attach the changes that would make the job fit, and re-raise it."""
        try:
            yield
        except Refusal as refusal:
            if self._finds_fixes:
                with silenced():
                    refusal.fixes = FixFinder(self._planner, self._recipe, self._hardware, self._flags).fixes()
            raise

    def _better_split(self, plan: Plan) -> list[str]:
        """Return a note if `strategy.device_map=auto` would give faster pipeline steps than the user's device map."""
        if self._recipe.strategy.device_map == "auto":
            return []
        automatic = amended(self._recipe, ["strategy.device_map=auto", f"strategy.stages={plan.layout.pipeline}"])
        best = self._planner.compare(automatic, self._hardware).best
        if best.seconds >= _WORTH_ANOTHER_MAP * plan.step_seconds:
            return []
        sizes = ", ".join(str(len(best.choice.layers_of(stage))) for stage in range(plan.layout.pipeline))
        times = f"{format_seconds(best.seconds)} a step against {format_seconds(plan.step_seconds)}"
        return [f"A better split: strategy.device_map=auto gives {sizes} layers, and about {times}."]
