"""Comparing the parallel layouts that a recipe allows on the given hardware, and picking the fastest that fits.

A layout is the size of each kind of parallelism, such as 4-way data parallelism with 2-way context parallelism.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from launcher.errors import Refusal
from launcher.hardware.devices import DTYPES, Hardware
from launcher.model.spec import ModelSpec
from launcher.objectives import objective_of
from launcher.objectives.distillation import Distillation, TeacherStates
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice, KernelChoice, engine_of
from launcher.planning.constraints import Constraints
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.search import TIGHTNESS_PENALTY, Candidate, Search
from launcher.planning.teacher import FakeTeacherOutputs, TeacherLoad, about_the_teacher
from launcher.planning.workload import ImageLoad, Workload
from launcher.recipe.schema import Recipe

# A layout ties with the fastest layout unless the fastest takes less than this fraction of its step time. The estimates
# are too rough to tell such layouts apart, so the simplest of them wins.
_TIE = 0.97


@dataclass(frozen=True)
class Planner:
    """Chooses the parallel layout, the micro-batch size and the memory settings for one model.

    To predict memory and time, the planner traces the model on fake tensors, and caches the traces. A copy of a
    `Planner` made with `dataclasses.replace` shares that cache, so planning with the copy is quick.
    """

    spec: ModelSpec
    # The lengths of the data's sequences. Without them, every sequence is taken to have `data.max_length` tokens.
    workload: Workload | None = None
    # The kernels that the ranks chose after testing them at start-up. If this is None, the planner chooses the kernels.
    kernels: tuple[KernelChoice, ...] | None = None
    # Whether the job only evaluates, and so needs no room for gradients, optimizer state or saved activations.
    is_forward_only: bool = False
    # Whether to assume that unmeasured data has images, even if the recipe does not set `data.image_tokens` or
    # `method.vision`. This is ignored if there is a `workload`.
    assumes_images: bool = False
    # The number of tokens in the data, if the user gave that in place of the data. Ignored if there is a `workload`.
    data_tokens: int | None = None
    # The teacher, if the job is a distillation.
    teacher: TeacherLoad | None = None
    # Whether `spec` is itself a teacher, whose pass computes hidden states and no loss.
    is_teacher: bool = False
    _profiles: Callable[..., ModelProfile] = field(default_factory=lambda: cache(ModelProfile), repr=False)
    # The results of `_largest_images`, keyed by `data.image_tokens`.
    _image_loads: dict[int | str, ImageLoad] = field(default_factory=dict, repr=False)

    def compare(self, recipe: Recipe, hardware: Hardware) -> "Comparison":
        """Return a `Comparison` of the parallel layouts that the recipe allows.

        The layouts are not searched until a result of the `Comparison` is used. Raises `Refusal` if the job is
        impossible for a reason other than lack of memory.
        """
        objective = objective_of(recipe)
        if self.is_forward_only:
            objective = objective.for_evaluation()
        workload = self._workload_for(recipe, objective.needs.examples.group_size)
        if objective.needs.samples_replies:
            traits = self.spec.traits
            settings = recipe.objective
            workload = workload.with_replies(
                settings.group_size, settings.max_new_tokens, traits.position_limit, traits.can_share_prompts
            )
        constraints = Constraints(self.spec.for_method(recipe), recipe, hardware, workload, self.is_forward_only)
        dtype = DTYPES[constraints.precision]
        if self.is_teacher:
            objective = TeacherStates(recipe.objective, dtype)
        elif self.teacher:
            objective = Distillation(recipe.objective, FakeTeacherOutputs(self.teacher.teacher, dtype))

        def make_profile() -> ModelProfile:
            profile = self._profiles(
                constraints.spec,
                objective,
                constraints.precision,
                self.kernels or constraints.kernels,
                hardware.on_gpus,
                recipe.train.compile,
                self.is_forward_only,
            )
            # If the data was not measured, `self.images` may run the image processor on a very large image. That is
            # slow, so it is done here, when memory is first predicted, and no earlier.
            images = workload.images or self.images(recipe)
            return profile.with_images(images) if images else profile

        return Comparison(constraints, make_profile, self.teacher, self._compare_teacher(constraints))

    def of_teacher(self, recipe: Recipe) -> "Planner":
        """Return the planner of the teacher's pass over the data of the job that `recipe` describes."""
        assert self.teacher
        # Hide the number of sequences. Otherwise data that is too small to keep every device busy would be refused.
        workload = self.workload and replace(self.workload, sequences=None, prompts=None)
        return Planner(
            spec=self.teacher.teacher.spec,
            workload=workload,
            is_forward_only=True,
            assumes_images=self.assumes_images or recipe.expects_images,
            is_teacher=True,
            _profiles=self._profiles,
            _image_loads=self._image_loads,
        )

    def _compare_teacher(self, student: Constraints) -> "Comparison | None":
        """Compare the layouts for the teacher's pass. Return None if there is no teacher, or it need not run."""
        if not self.teacher or self.teacher.is_stored(DTYPES[student.precision]):
            return None
        teacher = self.teacher.teacher
        recipe = teacher.recipe_for(student.recipe, student.precision, len(student.hardware.devices))
        try:
            return self.of_teacher(student.recipe).compare(recipe, student.hardware)
        except Refusal as refusal:
            raise about_the_teacher(refusal, teacher) from None

    def images(self, recipe: Recipe) -> ImageLoad | None:
        """Return the images to plan for: those measured in the data or, without the data, those that are assumed."""
        if self.workload:
            return self.workload.images
        return self._largest_images(recipe) if self.assumes_images or recipe.expects_images else None

    def with_smaller_images(self, recipe: Recipe) -> "Planner":
        """Return a planner for the data as it would be tokenized under the recipe's lower `data.image_tokens`.

        That setting must be one of the values that `budgets_below` returns for the data's largest image.
        """
        workload = self.workload
        if not (workload and workload.images):
            return self
        length = workload.images.longest_document_at[int(recipe.data.image_tokens)]
        # With smaller images, more examples fit in a packed sequence, so packed sequences do not get shorter.
        if recipe.data.packing and not recipe.objective.needs.samples_replies:
            length = max(length, recipe.data.packed_length(self.spec.trained_length))
        # With smaller images, an example that is already truncated would keep more text, and so might not get shorter.
        is_any_truncated = workload.examples_past(workload.longest_document) > 0
        group_size = recipe.objective.needs.examples.group_size
        workload = replace(workload, images=workload.images.limited_to(self._largest_images(recipe)))
        if length * group_size < workload.longest[0] and not is_any_truncated:
            workload = workload.shortened(length, group_size)
        return replace(self, workload=workload)

    def _workload_for(self, recipe: Recipe, group_size: int) -> Workload:
        """Return the sequence lengths to plan for, which are normally those measured in the data.

        Every document is assumed to have the recipe's maximum length in two cases: if no data was measured, or if
        `data.max_length` is now shorter than the measured lengths, as when the planner tests whether lowering that
        setting would make the job fit.
        """
        workload = self.workload
        length = recipe.data.packed_length(self.spec.trained_length)
        if workload is None and self.data_tokens:
            return Workload.of_tokens(self.data_tokens, length, documents=group_size)
        if workload is None:
            return Workload.of_length(length, documents=group_size)
        is_within_length = workload.longest_document <= length and workload.longest[0] <= length * group_size
        if is_within_length or recipe.data.max_length == "auto":
            return workload
        return workload.shortened(length, group_size)

    def _largest_images(self, recipe: Recipe) -> ImageLoad:
        """Return a worst-case `ImageLoad`: sequences full of the largest images that `data.image_tokens` allows."""
        budget = recipe.data.image_tokens
        if budget not in self._image_loads:
            assert self.spec.image_traits  # Reading this probes the model, and raises `Refusal` if it is unsupported.
            self._image_loads[budget] = ImageLoad.assumed(self.spec.processor(recipe.data))
        return self._image_loads[budget]


class Comparison:
    """Finds the best settings for each allowed layout, and the best layout overall. Both are computed on first use."""

    def __init__(
        self,
        constraints: Constraints,
        make_profile: Callable[[], ModelProfile],
        teacher: TeacherLoad | None = None,
        of_teacher: "Comparison | None" = None,
    ) -> None:
        """In distillation, `of_teacher` compares the layouts of the teacher's pass, unless the pass is not needed."""
        self.constraints = constraints
        self.teacher = teacher
        self.of_teacher = of_teacher
        self.layouts = constraints.layouts
        self._make_profile = make_profile
        # Whether `best` is an earlier run's choice, which `keep` has put in place of the fastest.
        self.is_kept = False

    @cached_property
    def search(self) -> Search:
        constraints = self.constraints
        return Search(constraints, self._make_profile(), constraints.search_space(), constraints.workload)

    @cached_property
    def candidates(self) -> list[Candidate]:
        candidates: list[Candidate] = []
        # Search the expert-parallel layouts last. `_is_needless` can then use the results of the other layouts to skip
        # many expert-parallel layouts.
        for strategy, layout in sorted(self.layouts, key=lambda pair: pair[1].expert > 1):
            if not _is_needless(strategy, layout, candidates):
                candidates.append(self.search.best(strategy, layout))
        return candidates

    @cached_property
    def best(self) -> Candidate:
        """The fastest candidate that fits in memory, or the simplest of those that tie with it.

        If no candidate fits, this is the candidate that comes closest to fitting.
        """
        emptiest = min(self.candidates, key=lambda candidate: candidate.worst_fullness)
        if not emptiest.fits:
            return emptiest
        fastest = min(map(_penalized_seconds, self.candidates))
        tied = [candidate for candidate in self.candidates if _TIE * _penalized_seconds(candidate) <= fastest]
        return min(tied, key=lambda candidate: _complexity(candidate.choice))

    def keep(self, choice: Choice) -> None:
        """Reuse an earlier run's parallel layout, micro-batch size and memory settings, if possible.

        `choice` holds these settings. They become `best` if the recipe still allows them and they still fit in memory.
        A resumed run matches an uninterrupted run bit for bit only if they stay the same.
        """
        if (choice.strategy, choice.layout) not in self.layouts:
            return
        if candidate := self.search.again(choice):
            self.best = candidate
            self.is_kept = True

    def any_fit(self) -> bool:
        """Say whether any layout fits, which is quicker than finding the best. A teacher has to fit too."""
        fits = any(self.search.can_fit(strategy, layout) for strategy, layout in self.layouts)
        return fits and (self.of_teacher is None or self.of_teacher.any_fit())

    def longest_sequence(self) -> int:
        """Return the length of the longest sequence that fits under any layout, and that a teacher can run too."""
        longest = self.search.longest_sequence(self.layouts)
        return min(longest, self.of_teacher.longest_sequence()) if self.of_teacher else longest


def _is_needless(strategy: str, layout: Layout, searched: list[Candidate]) -> bool:
    """Say whether to skip a parallel layout, because the results for earlier layouts show that it cannot be the best.

    `searched` holds those results: the best settings that were found for each earlier layout.
    """
    engine = engine_of(strategy)
    fitting = [candidate for candidate in searched if candidate.fits and candidate.choice.engine == engine]
    without_expert_parallel = [candidate for candidate in fitting if candidate.choice.layout.expert == 1]
    if layout.expert > 1 and layout.context > 1 and without_expert_parallel:
        # `layout` combines expert and context parallelism. Compare it with `best`, the fastest choice without expert
        # parallelism. Search `layout` only if it has the same strategy as `best`, and a context-parallel size no larger
        # than that of `best`.
        best = min(without_expert_parallel, key=_penalized_seconds).choice
        return strategy != best.strategy or layout.context > best.layout.context
    # Once a context-parallel layout fits with memory to spare, splitting the sequences further only adds communication.
    # So skip `layout` if its context-parallel size is at least 4 times that of such a layout (8 against 2, for
    # example), and the two have the same strategy, shard size and expert-parallel size.
    for candidate in fitting:
        other = candidate.choice.layout
        is_alike = (
            candidate.choice.strategy == strategy and other.shard == layout.shard and other.expert == layout.expert
        )
        if is_alike and candidate.is_comfortable and 1 < other.context <= layout.context // 4:
            return True
    return False


def _complexity(choice: Choice) -> tuple[int, ...]:
    """Return a sort key that puts simpler choices first.

    From simplest to most complex, these are: whole copies, sharded weights, a pipeline, context parallelism (over few
    devices before many), expert parallelism, and offload.
    """
    layout = choice.layout
    return choice.offload != "none", layout.expert > 1, layout.context, layout.pipeline > 1, layout.shard > 1


def _penalized_seconds(candidate: Candidate) -> float:
    """Return a candidate's seconds per step, with any generating, multiplied by a penalty if it barely fits."""
    return candidate.seconds_with_sampling * (1 if candidate.is_comfortable else TIGHTNESS_PENALTY)
