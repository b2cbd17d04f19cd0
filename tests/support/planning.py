"""Planning many questions about one model, which is then probed and traced only once."""

from functools import cache

from launcher import Refusal, load_recipe
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.model.source import ModelSource, shipped_shape
from launcher.model.spec import ModelSpec
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from tests.support.cases import WHOLE_MATRIX


@cache
def _planner(recipe_name, model):
    recipe = load_recipe(recipe_name, [f"model.name={model}"])
    return Planner(ModelSpec.of(recipe, shipped_shape(model) or ModelSource.open(model, None, False)))


def comparison(recipe_name, overrides, **flags):
    """Raises refusals without looking for their fixes."""
    recipe = load_recipe(recipe_name, overrides)
    return _planner(recipe_name, recipe.model.name).compare(recipe, find_hardware(HardwareFlags(**flags), False))


def answer(recipe_name, overrides, longest=WHOLE_MATRIX, **flags):
    """The plan, or the refusal. Only with `longest` has it a `max_context`, which takes a second search."""
    recipe, hardware = load_recipe(recipe_name, overrides), HardwareFlags(**flags)
    try:
        return Decision(
            _planner(recipe_name, recipe.model.name), recipe, find_hardware(hardware, False), hardware
        ).plan(finds_longest_context=longest)
    except Refusal as refusal:
        return refusal


def applying(fix, recipe_name, overrides, **flags):
    added = {
        name.removeprefix("--").replace("-", "_"): value
        for name, value in zip(fix.flags[::2], fix.flags[1::2], strict=True)
    }
    added = {name: int(value) if value.isdigit() else value for name, value in added.items()}
    return answer(recipe_name, [*overrides, *fix.overrides], **flags | added)


def assert_sound(plan):
    """It fits, uses every device, and has room for the whole batch."""
    assert not isinstance(plan, Refusal), plan.describe()
    layout = plan.layout
    assert all(device.peak_bytes + device.overhead_bytes <= device.capacity_bytes for device in plan.devices)
    assert plan.host_bytes <= (plan.host_capacity_bytes or plan.host_bytes)
    assert layout.data * layout.context * layout.pipeline == len(plan.devices)
    assert layout.data * layout.pipeline <= plan.batch_size <= layout.data * plan.micro_batches * plan.micro_batch_size
    assert all(len(plan.layers_of(stage)) for stage in range(layout.pipeline))
    assert plan.max_context is None or plan.max_context >= plan.longest_row
    return plan
