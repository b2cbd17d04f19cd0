"""Reading `--price`, the price of one GPU for an hour, for each machine that is planned."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from launcher.errors import BadInput
from launcher.hardware.catalogue import card_named
from launcher.hardware.machines import Machine
from launcher.utils.units import counted

Prices = float | str | Sequence[float | str] | Mapping[str, float | str]
_FORMS = "Give one for all (--price 2.50), one for each machine (--price 2.50,1.20), or cards' (--price H100=2.50)."


def prices_of(written: Prices | None, machines: list[Machine]) -> list[float | None]:
    """Return each machine's price for a GPU-hour, or None for a machine whose cards were given no price."""
    entries = _entries(written)
    if not entries:
        return [None] * len(machines)
    if all("=" in entry for entry in entries):
        return _by_card(entries, machines)
    if any("=" in entry for entry in entries):
        raise BadInput(f"--price has prices with a card's name and without. {_FORMS}")
    prices: list[float | None] = [_amount(entry) for entry in entries]
    if len(prices) not in (1, len(machines)):
        raise BadInput(f"--price has {len(prices)} prices for {counted(len(machines), 'machine')}. {_FORMS}")
    return prices * len(machines) if len(prices) == 1 else prices


def _entries(written: Prices | None) -> list[str]:
    """Return the prices as a flat list of texts, each like "2.5" or "H100=2.5"."""
    if written is None:
        return []
    if isinstance(written, Mapping):
        return [f"{card}={price}" for card, price in written.items()]
    values = written if isinstance(written, list | tuple) else [written]
    return [entry for value in values for entry in str(value).split(",")]


def _amount(written: str) -> float:
    match = re.fullmatch(r"\s*[$€£]?\s*(\d{1,9}(?:\.\d{0,18})?|\.\d{1,18})\s*", written)
    if not match:
        raise BadInput(f"--price has {written!r}, which should be the price of one GPU for an hour, such as 2.50.")
    return float(match[1])


def _by_card(entries: list[str], machines: list[Machine]) -> list[float | None]:
    """Price each machine by its cards. A node of mixed cards gets the mean of their prices."""
    planned = {_key(card): card for machine in machines for card in machine.cards}
    if not planned:
        raise BadInput("--price names a card, which needs --gpus. For this machine, give a number: --price 2.50.")
    by_card: dict[str, float] = {}
    for entry in entries:
        name, _, amount = entry.partition("=")
        if _key(name) not in planned:
            raise BadInput(f"--price names {name}, and --gpus has only {', '.join(planned.values())}.")
        if _key(name) in by_card:
            raise BadInput(f"--price names {name} twice. {_FORMS}")
        by_card[_key(name)] = _amount(amount)

    prices: list[float | None] = []
    for machine in machines:
        known = [by_card[_key(card)] for card in machine.cards if _key(card) in by_card]
        if 0 < len(known) < len(machine.cards):
            raise BadInput(f"--price has only some of the cards of {machine.name}. Give a price for each of them.")
        prices.append(fmean(known) if known else None)
    return prices


def _key(card: str) -> str:
    """Return a spelling of a card's name, or of its size, that is the same however the user wrote it."""
    known = card_named(card)
    return known[0] if known else card.strip().lower()
