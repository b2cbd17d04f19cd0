"""Comparing the layouts that a recipe allows on some hardware, and picking one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

from launcher.hardware.devices import Hardware
from launcher.model.spec import ModelSpec
from launcher.objectives import objective_of
from launcher.parallel.mesh import Layout
from launcher.parallel.plans import Choice, KernelChoice, engine_of
from launcher.planning.constraints import Constraints
from launcher.planning.costs.profile import ModelProfile
from launcher.planning.search import TIGHTNESS_PENALTY, Candidate, Search
from launcher.planning.workload import Workload
from launcher.recipe.schema import Recipe

# A simpler strategy is kept unless a later one is estimated to be this much faster.
_WORTH_SWITCHING = 0.97


@dataclass
class Planner:
    """Plans for one model. A copy made with `dataclasses.replace` shares its traces, so trying variants is quick."""

    spec: ModelSpec
    # The data's own sequences, once it has been read.
    workload: Workload | None = None
    # The kernels that the ranks have chosen, once they have.
    kernels: tuple[KernelChoice, ...] | None = None
    # Whether the job only evaluates, and so needs no room for a backward pass.
    is_forward_only: bool = False
    _profiles: Callable[..., ModelProfile] = field(default_factory=lambda: cache(ModelProfile), repr=False)

    def compare(self, recipe: Recipe, hardware: Hardware) -> "Comparison":
        """Set up a comparison, which is priced only when asked. Raises every refusal that does not depend on memory."""
        objective = objective_of(recipe)
        workload = self._workload_for(recipe, objective.needs.examples.group_size)
        constraints = Constraints(self.spec.for_method(recipe), recipe, hardware, workload)
        kernels = constraints.precision, self.kernels or constraints.kernels, hardware.on_gpus
        make_profile = partial(self._profiles, constraints.spec, objective, *kernels, recipe.train.compile)
        return Comparison(constraints, make_profile)

    def _workload_for(self, recipe: Recipe, group_size: int) -> Workload:
        """Give the data's own sequences, unless there is no data or the recipe tries a shorter length."""
        workload, length = self.workload, recipe.data.packed_length(self.spec.trained_length)
        if workload is None:
            return Workload.of_length(length, None, group_size)
        is_within = workload.longest_document <= length and workload.longest[0] <= length * group_size
        if is_within or recipe.data.max_length == "auto":
            return workload
        return replace(Workload.of_length(length, workload.sequences, group_size), batch_size=workload.batch_size)


class Comparison:
    """The best candidate of each allowed layout, and the best of those."""

    def __init__(self, constraints: Constraints, make_profile: Callable[[], ModelProfile]) -> None:
        self.constraints, self.layouts, self._make_profile = constraints, constraints.layouts, make_profile

    @cached_property
    def search(self) -> Search:
        return Search(
            self.constraints, self._make_profile(), self.constraints.search_space(), self.constraints.workload
        )

    @cached_property
    def candidates(self) -> list[Candidate]:
        candidates: list[Candidate] = []
        for strategy, layout in sorted(self.layouts, key=lambda pair: pair[1].expert > 1):
            if not _is_needless(strategy, layout, candidates):
                candidates.append(self.search.best(strategy, layout))
        return candidates

    @cached_property
    def best(self) -> Candidate:
        """The fastest candidate that fits, or else the nearest miss. The first use of this runs the search."""
        best = min(self.candidates, key=lambda candidate: max(candidate.fullness, candidate.host_fullness))
        if not best.fits:
            return best
        best = self.candidates[0]
        for candidate in self.candidates:
            if _weighed(candidate) < _WORTH_SWITCHING * _weighed(best):
                best = candidate
        return best

    def keep(self, choice: Choice) -> None:
        """Make an earlier choice the best if it is allowed and fits, since only that one resumes bit for bit."""
        if (choice.strategy, choice.layout) in self.layouts and (candidate := self.search.again(choice)):
            self.best = candidate

    def any_fit(self) -> bool:
        """Say whether any layout fits, which is quicker than finding the best."""
        return any(self.search.can_fit(strategy, layout) for strategy, layout in self.layouts)


def _is_needless(strategy: str, layout: Layout, priced: list[Candidate]) -> bool:
    fitting = [one for one in priced if one.fits and one.choice.engine == engine_of(strategy)]
    gathering = min((one for one in fitting if one.choice.layout.expert == 1), key=_weighed, default=None)
    # Spread experts are no reason to split sequences further, or in another way, than is best without them.
    if layout.expert > 1 and layout.context > 1 and gathering:
        return strategy != gathering.choice.strategy or layout.context > gathering.choice.layout.context
    # More context parallelism only adds transfers, once a strategy fits comfortably with far less.
    return any(
        (one.choice.strategy, one.choice.layout.shard, one.choice.layout.expert)
        == (strategy, layout.shard, layout.expert)
        and one.is_comfortable
        and 1 < one.choice.layout.context <= layout.context // 4
        for one in fitting
    )


def _weighed(candidate: Candidate) -> float:
    """Give a candidate's time, with a penalty if it barely fits."""
    return candidate.seconds * (1 if candidate.is_comfortable else TIGHTNESS_PENALTY)
