"""Gather the ranks' output and put it in an order that does not depend on timing."""

import difflib
from dataclasses import dataclass, field
from typing import Any

from gradclinic.ranks.outcome import Output, name_ranks

_LONGEST_TO_ALIGN = 2000  # aligning is quadratic


@dataclass(frozen=True)
class Item:
    """A line of "stdout" or "stderr", or a "display" whose text stands for its bundle in comparisons."""

    kind: str
    text: str
    bundle: Any = field(default=None, compare=False)


class Transcript:
    """Each rank's output so far, as a terminal would show it."""

    def __init__(self, ranks: int) -> None:
        self._items: list[list[Item]] = [[] for _ in range(ranks)]
        self._open_lines = [{"stdout": "", "stderr": ""} for _ in range(ranks)]

    def add(self, output: Output) -> None:
        """Take one piece of output from `launch`."""
        items, open_lines = self._items[output.rank], self._open_lines[output.rank]
        if isinstance(output.data, str):
            *lines, rest = (open_lines[output.kind] + output.data).split("\n")
            items += [Item(output.kind, _overwritten(line)) for line in lines]
            open_lines[output.kind] = _overwritten(rest) + "\r" * rest.endswith("\r")
            return
        items[:] = self._so_far(output.rank)
        open_lines.update(stdout="", stderr="")
        data = output.data[0]
        if data.keys() == {"text/plain"}:
            items += [Item("stdout", line) for line in data["text/plain"].split("\n")]
        else:
            # The plain text of a rich object is often only its address.
            rich = {mime: content for mime, content in data.items() if mime != "text/plain"}
            items.append(Item("display", repr(rich), output.data))

    def latest(self, lines: int) -> str:
        """The last few lines of each rank, for a run in progress."""
        ranks = range(len(self._items))
        recent = [(rank, item) for rank in ranks for item in self._so_far(rank)[-lines:]]
        return "\n".join(
            f"[rank {rank}] {item.text[:300]}" for rank, item in recent if item.kind != "display"
        )

    def merged(self) -> list[tuple[str, Item]]:
        """All the output, labelled. What several ranks showed at the same point is there once."""
        count = len(self._items)
        ranks_by_output: dict[tuple[Item, ...], list[int]] = {}
        for rank in range(count):
            ranks_by_output.setdefault(tuple(self._so_far(rank)), []).append(rank)
        rows: list[tuple[list[int], Item]] = []
        for items, ranks in ranks_by_output.items():
            rows = _weave(rows, [(ranks, item) for item in items])
        labels = ["[all ranks]" if len(ranks) == count > 1 else f"[{name_ranks(ranks)}]" for ranks, _ in rows]
        width = max(map(len, labels), default=0)
        return [(label.ljust(width), item) for label, (_, item) in zip(labels, rows, strict=True)]

    def _so_far(self, rank: int) -> list[Item]:
        unfinished = [Item(kind, _overwritten(text)) for kind, text in self._open_lines[rank].items() if text]
        return self._items[rank] + unfinished


def _overwritten(line: str) -> str:
    """What a line has become after its carriage returns, as with a progress bar."""
    return line.rstrip("\r").rpartition("\r")[2]


def _weave(
    old: list[tuple[list[int], Item]], new: list[tuple[list[int], Item]]
) -> list[tuple[list[int], Item]]:
    if max(len(old), len(new)) > _LONGEST_TO_ALIGN:
        return old + new
    matcher = difflib.SequenceMatcher(None, [item for _, item in old], [item for _, item in new])
    woven = []
    for verdict, i, j, k, m in matcher.get_opcodes():
        if verdict == "equal":
            woven += [(sorted(a + b), item) for (a, item), (b, _) in zip(old[i:j], new[k:m], strict=True)]
        else:
            woven += old[i:j] + new[k:m]
    return woven
