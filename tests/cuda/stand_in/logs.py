"""The stand-in's log of one process. A line's first word is its kind:

launch   a kernel, by its name        wait     the host waits for the device
copy     from where to where, bytes   compile  a kernel built at run time, or a cuDNN plan
nccl     a group, a call, its sizes   context  the first use of a card
pin      bytes of host memory         begin, end   a step, a decoded token or the stock vision tower's code
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path


@dataclass(frozen=True)
class Log:
    lines: list[list[str]]

    @classmethod
    def read(cls, file: Path) -> "Log":
        return cls([line.split() for line in file.read_text().splitlines()] if file.exists() else [])

    def of_kind(self, kind: str) -> list[list[str]]:
        return [words[1:] for words in self.lines if words[0] == kind]

    def spans(self, what: str) -> list["Log"]:
        """Cut out each `step` or each `token`."""
        begins, ends = (
            [at for at, words in enumerate(self.lines) if words == [mark, what]] for mark in ("begin", "end")
        )
        return [Log(self.lines[begin:end]) for begin, end in zip(begins, ends, strict=True)]

    def without_waits_in(self, what: str) -> "Log":
        """Drop the waits inside each `tower`, for example. Such spans may be nested."""
        depths = accumulate((words == ["begin", what]) - (words == ["end", what]) for words in self.lines)
        return Log([words for words, depth in zip(self.lines, depths, strict=True) if not depth or words[0] != "wait"])

    @property
    def launches(self) -> int:
        return len(self.of_kind("launch"))

    @property
    def waits(self) -> int:
        """Count the waits with something to wait for: work has been queued since the one before."""
        kinds = [words[0] for words in self.lines if words[0] in ("launch", "copy", "nccl", "wait")]
        return sum(kind == "wait" != before for before, kind in zip(["wait", *kinds], kinds, strict=False))

    @property
    def waits_inside(self) -> int:
        """Count the waits that come before the last launch, and so leave the device idle."""
        last = max(at for at, words in enumerate(self.lines) if words[0] == "launch")
        return Log(self.lines[:last]).waits


def mismatched_nccl_calls(logs: list[Log]) -> list[str]:
    """Say where real NCCL would hang: ranks of a group differ in their collectives, or a send has no receive."""
    collectives: dict[str, list[list[list[str]]]] = defaultdict(list)
    transfers: dict[tuple[str, ...], dict[str, list[list[str]]]] = defaultdict(lambda: {"send": [], "receive": []})
    for log in logs:
        own = defaultdict(list)
        for group, call, *sizes in log.of_kind("nccl"):
            if call in ("send", "receive"):
                transfers[group, *sizes[2:]][call].append(sizes[:2])
            elif call != "destroy":  # A rank may exit without.
                own[group].append([call, *sizes])
        for group, calls in own.items():
            collectives[group].append(calls)
    problems = []
    for group, by_rank in collectives.items():
        size = int(by_rank[0][0][1])
        if by_rank != [by_rank[0]] * size:
            counts = [Counter(call for call, *_ in calls) for calls in by_rank]
            problems.append(f"the {size} ranks of group {group} made different calls: {counts}")
    for (group, sender, receiver), calls in transfers.items():
        if calls["send"] != calls["receive"]:
            problems.append(f"in group {group}, rank {sender} sent what rank {receiver} did not receive")
    return problems
