"""Finding the fewest GPUs on which a job fits.

More GPUs do not always help. A job that fits on 4 may be refused on 5, because its attention heads, its experts or its
batch do not divide among them, or because each added device brings buffers for communication. So bisection could miss
the answer, and every size is tried in order. That is quick, because all sizes share the model's traces.
"""

from launcher.errors import BadInput, Refusal
from launcher.hardware.inventory import find_hardware
from launcher.hardware.machines import Machine
from launcher.planning.planner import Planner
from launcher.recipe.schema import Recipe
from launcher.utils.terminal import silenced
from launcher.utils.threads import on_one_thread


@on_one_thread()
def fewest_that_fit(planner: Planner, recipe: Recipe, machine: Machine) -> tuple[Machine, bool]:
    """Return the smallest of `machine.sizes()` on which the recipe fits as it is, and True.

    If none fits, return the size that best shows why, and False. That is the largest single node that lacks only
    memory or, if there is no such node, the full node.
    """
    best_example = Machine(machine.flags)
    for size in machine.sizes():
        hardware = find_hardware(size.flags, to_run=False)
        try:
            with silenced():
                if planner.compare(recipe, hardware).any_fit():
                    return size, True
        except (Refusal, BadInput):  # No layout is allowed at this size, or the recipe's device map is for another.
            continue
        if hardware.nodes == 1:
            best_example = size
    return best_example, False
