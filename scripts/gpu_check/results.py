"""The results file: the machine, and each check's status and figures. It is rewritten after every check."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.utils.disk import replace_json


@dataclass
class Results:
    path: Path
    content: dict[str, Any]

    @classmethod
    def open(cls, path: Path, cards: list[str]) -> "Results":
        """Go on with the file if there is one. A rehearsal has no cards."""
        content: dict[str, Any] = {"version": 1, "rehearsal": not cards, "cards": cards, "sections": {}}
        advice = "Name another file with --results, or delete that one."
        if path.exists():
            try:
                content = json.loads(path.read_bytes(), parse_constant=str)
                earlier = content["cards"]
                Counter(check["status"] for part in content["sections"].values() for check in part["checks"].values())
            except (OSError, ValueError, KeyError, TypeError, AttributeError):
                raise BadInput(f"{path} is not a results file of scripts/gpu-check. {advice}") from None
            if earlier != cards:
                raise BadInput(f"{path} has the results of {', '.join(earlier) or 'a rehearsal'}. {advice}")
        results = cls(path, content)
        try:
            results.save()
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}. Name another file with --results.") from None
        return results

    def section(self, name: str) -> dict[str, Any]:
        return self.content["sections"].setdefault(name, {"finished": False, "seconds": 0, "checks": {}})

    def reopen(self, name: str, forget_passed: bool) -> None:
        """Forget a section's failures, so that those checks run again."""
        section = self.section(name)
        kept = {
            check: one for check, one in section["checks"].items() if one["status"] != "failed" and not forget_passed
        }
        if kept != section["checks"]:
            section.update(finished=False, checks=kept, seconds=section["seconds"] if kept else 0)

    def record(self, section: str, check: str, result: dict[str, Any]) -> None:
        self.section(section)["checks"][check] = result
        self.save()
        figures = {key: value for key, value in result.get("figures", {}).items() if not isinstance(value, list | dict)}
        detail = result.get("reason") or ", ".join(f"{key} {value}" for key, value in figures.items())
        print(f"  {result['status']:<8}{check} ({result['seconds']:.0f} s): {detail}", flush=True)

    def save(self) -> None:
        replace_json(self.path, self.content)

    def _counts(self, names: list[str]) -> Counter[str]:
        return Counter(check["status"] for name in names for check in self.section(name)["checks"].values())

    def all_passed(self, names: list[str]) -> bool:
        return not self._counts(names)["failed"] and all(self.section(name)["finished"] for name in names)

    def summary(self, names: list[str]) -> str:
        counts, lines = self._counts(names), [f"The results are in {self.path}."]
        if left := [name for name in names if not self.section(name)["finished"]]:
            lines.append(f"Not finished: {', '.join(left)}. Run the same command to go on.")
        lines.append(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
        return "\n".join(lines)
