"""Reading the machines, prices and size in tokens that `plan` is asked about."""

import pytest

from launcher import BadInput
from launcher.errors import Fix
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.hardware.machines import parse_machines
from launcher.hardware.prices import prices_of
from launcher.utils.counts import parse_tokens
from launcher.utils.units import format_cost, format_estimate


def machines(gpus, **flags):
    return parse_machines(gpus, HardwareFlags(**flags))


@pytest.mark.parametrize(
    ("gpus", "names"),
    [
        (["8xH100", "2 x NVIDIA A100-SXM4-80GB", "4x24GiB"], ["8xH100", "2xA100-80GB", "4x24GiB"]),
        ("1xRTX3090,1xT4", ["1xRTX3090,1xT4"]),
        ("1x24GiB,1x24GiB", ["1x24GiB,1x24GiB"]),
        ("2xH100, 4xH100,8xh100", ["2xH100", "4xH100", "8xH100"]),
        ("8xH200,4x8xH100", ["8xH200", "4x8xH100"]),
        ("fewest:H100,H200,2xT4,Fewest:4xL4", ["fewest:H100", "fewest:H200", "2xT4", "fewest:4xL4"]),
        ("2x4x24GiB", ["2x4x24GiB"]),
    ],
)
def test_gpus_names_machines_and_a_mixed_node_stays_one(gpus, names):
    assert [machine.name for machine in machines(gpus)] == names


@pytest.mark.parametrize("gpus", ["2xH200-PCIe", "2xH100 PCIe", "2xA100-PCIE-40GB", "H100", "2x10.5GiB,1xT4"])
def test_a_tidied_name_describes_the_same_hardware(gpus):
    (machine,) = machines(gpus)
    assert find_hardware(machine.flags, False) == find_hardware(HardwareFlags(gpus=gpus), False)


def test_fewest_fills_a_node_and_then_adds_nodes():
    (machine,) = machines("fewest:3xH100")
    names = [size.name for size in machine.sizes()]
    assert names[:5] + names[-1:] == ["1xH100", "2xH100", "3xH100", "2x3xH100", "3x3xH100", "64x3xH100"]


def test_a_fix_is_written_so_that_the_command_takes_it():
    fix = Fix((), ("--gpus", "8xH100", "--nodes", "3"), changes_result=False, peak_bytes=1, needed_bytes=1)
    plain, own_nodes, fewest = machines(["4xH100", "1x4xH100", "fewest:H100"])
    assert plain.respelled(fix) == fix
    assert own_nodes.respelled(fix).flags == fewest.respelled(fix).flags == ("--gpus", "3x8xH100")


def test_a_value_that_may_have_been_meant_otherwise_gets_a_note():
    notes = [" ".join(machine.notes()) for machine in machines(["4xA100-80GB,8xH100", "32xH100", "4x8xH100"])]
    assert ("--gpus once for each" in notes[0], "--gpus 8xH100 --nodes 4" in notes[1], notes[2]) == (True, True, "")


@pytest.mark.parametrize(
    ("gpus", "flags", "complaint"),
    [
        ("fewest", {}, "should be like fewest:H100"),
        ("fewest:A100", {}, "A100-40GB or A100-80GB"),
        ("fewest:2x8xH100", {}, "should be like fewest:H100"),
        ("fewest:H100,", {}, "should be like fewest:H100"),
        ("fewest:H100", {"nodes": 2}, "Leave out --nodes"),
        ("fewest:H100", {"memory_limit": "9GiB,8GiB"}, "one size for all"),
        ("2x8xH100", {"nodes": 2}, "Leave out --nodes"),
        (["1xH100", ""], {}, "should be like 6xA100-40GB"),
        ([], {}, "a list of such texts"),
        (8, {}, "a list of such texts"),
        (["1xH100"] * 33, {}, "at most 32"),
    ],
)
def test_bad_machines_are_named(gpus, flags, complaint):
    with pytest.raises(BadInput, match=complaint):
        machines(gpus, **flags)


THREE = ["8xH100", "fewest:A100-80GB", "3xH100,1xT4"]


@pytest.mark.parametrize(
    ("price", "prices"),
    [
        (None, [None] * 3),
        (0, [0] * 3),
        ("$2.50", [2.5] * 3),
        (["3,2", ".5"], [3, 2, 0.5]),
        (["h100=3", "T4=1"], [3, None, 2.5]),
        ({"NVIDIA A100-SXM4-80GB": 1.5}, [None, 1.5, None]),
    ],
)
def test_each_machine_gets_its_price(price, prices):
    assert prices_of(price, machines(THREE)) == prices


@pytest.mark.parametrize(
    ("price", "complaint"),
    [
        *((price, "price of one GPU for an hour") for price in (-1, "nan", float("inf"), True, "", "2/h")),
        ("2,50", "2 prices for 3 machines"),
        ("H100=2,3", "with a card's name and without"),
        ("H200=2", "only H100, A100-80GB, T4"),
        ("H100=2,h100=3", "twice"),
        ("H100=2", "only some of the cards of 3xH100,1xT4"),
    ],
)
def test_bad_prices_are_named(price, complaint):
    with pytest.raises(BadInput, match=complaint):
        prices_of(price, machines(THREE))


@pytest.mark.parametrize("written", ["200M", " 200 m", "0.2B", "200000k", "2e8", "200,000,000", "200_000_000", 2e8])
def test_tokens_are_read_as_people_write_them(written):
    assert parse_tokens(written) == 200_000_000


@pytest.mark.parametrize("written", ["0", "-5M", "1.5", "1,5B", "1,500M", "200MB", "nan", "1e99", True, "", "9" * 9999])
def test_tokens_that_are_unclear_are_refused(written):
    with pytest.raises(BadInput, match="such as 200M"):
        parse_tokens(written)


def test_estimates_have_three_digits():
    assert [format_estimate(value) for value in (17_349, 999.7, 4.254, 0.03124, 0)] == [
        "17,300",
        "1,000",
        "4.25",
        "0.0312",
        "0",
    ]
    assert [format_cost(value) for value in (1254, 12.5, 0.00312)] == ["1,250", "12.50", "0.00312"]
