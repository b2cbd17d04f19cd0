"""Formatting a plan, or a table of plans, as HTML for a notebook.

A plan quotes the user's paths and names, so all text is escaped. The HTML has no script, and sets no colour for text
or for the page, so that it suits a light and a dark theme.
"""

import html
from collections.abc import Iterable

from launcher.errors import printable
from launcher.parallel.plans import DevicePlan, Plan
from launcher.reporting.plan import describe_fit, describe_layout, device_groups, plan_rows
from launcher.utils.units import format_bytes

# The colour of each kind of memory use in a device's bar.
_COLOURS = {
    "weights": "#4c78a8",
    "gradients": "#f58518",
    "optimizer": "#54a24b",
    "activations": "#b279a2",
    "overhead": "#9d9d9d",
}
_LEFT = 'style="text-align:left;vertical-align:top"'


def plan_html(plan: Plan, price: float | None) -> str:
    heading = f"<p><b>Plan: {_escaped(describe_layout(plan))}</b><br>{_escaped(describe_fit(plan))}</p>"
    groups = device_groups(plan)
    rows = [(label, _bar(device)) for label, device in groups]
    rows.append(("Fullest" if len(groups) > 1 else "Each", _legend(plan.tightest)))
    rows += [(label, _escaped(text)) for label, text in plan_rows(plan, price)]
    body = "".join(f"<tr><th {_LEFT}>{_escaped(label)}</th><td {_LEFT}>{cell}</td></tr>" for label, cell in rows)
    return _block(f"{heading}<table>{body}</table>", plan.notes)


def table_html(cells: list[list[str]], remarks: list[str]) -> str:
    """Format a table whose first row has the headings, with a list of remarks below it."""
    headings, *rows = cells
    head = _row("th", headings)
    body = "".join(_row("td", row) for row in rows)
    return _block(f"<table><thead>{head}</thead><tbody>{body}</tbody></table>", remarks)


def _block(content: str, notes: Iterable[str]) -> str:
    items = "".join(f"<li>{_escaped(note)}</li>" for note in notes)
    # These classes stop MathJax, in its versions 2 and 3, from reading dollar signs in the text as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{content}<ul>{items}</ul></div>'


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag} {_LEFT}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def _bar(device: DevicePlan) -> str:
    """Draw a device's memory as a bar with a coloured part for each kind of use, followed by its figures."""
    whole = max(device.capacity_bytes, device.needed_bytes, 1)
    parts = "".join(
        f'<span style="width:{getattr(device, f"{kind}_bytes") / whole:.1%};background:{colour}"></span>'
        for kind, colour in _COLOURS.items()
    )
    frame = "display:inline-flex;width:20em;height:1em;border:1px solid #888;vertical-align:middle"
    figures = f"{format_bytes(device.needed_bytes)} of {format_bytes(device.capacity_bytes)}"
    return f'<span style="{frame}">{parts}</span> {figures}'


def _legend(device: DevicePlan) -> str:
    return ", ".join(
        f'<span style="color:{colour}">■</span> {kind} {format_bytes(size)}'
        for kind, colour in _COLOURS.items()
        if (size := getattr(device, f"{kind}_bytes"))
    )


def _escaped(text: str) -> str:
    return html.escape(printable(text))
