"""Pass the ranks' output on as it arrives: within a limit, and by default to this process's streams."""

import sys
from collections import Counter
from collections.abc import Callable

from gradclinic.ranks.outcome import Output

LINE_LIMIT = 2000
CHARACTER_LIMIT = 200_000
_LINES_PER_DISPLAY = 20


def limited(on_output: Callable[[Output], None]) -> Callable[[Output], None]:
    """Wrap `on_output` so that a rank that prints without end is cut short, with a notice."""
    lines: Counter[int] = Counter()
    characters: Counter[int] = Counter()
    cut: set[int] = set()

    def within_limit(output: Output) -> None:
        rank, text = output.rank, output.data
        if output.kind == "result":
            return on_output(output)
        if rank in cut:
            return
        if not isinstance(text, str):
            lines[rank] += _LINES_PER_DISPLAY
            if lines[rank] <= LINE_LIMIT:
                return on_output(output)
        else:
            kept = text[: CHARACTER_LIMIT - characters[rank]]
            *whole_lines, rest = kept.split("\n", LINE_LIMIT - lines[rank])
            lines[rank] += len(whole_lines)
            kept = kept.removesuffix(rest) if lines[rank] == LINE_LIMIT else kept
            if whole_lines or "\r" not in kept:  # a progress bar that redraws itself takes no more room
                characters[rank] += len(kept)
            on_output(Output(rank, output.kind, kept))
            if kept == text:
                return
        cut.add(rank)
        notice = (
            f"[output cut short: a rank may show {LINE_LIMIT:,} lines or {CHARACTER_LIMIT:,} characters]\n"
        )
        on_output(Output(rank, "stdout", notice if lines[rank] >= LINE_LIMIT else f"\n{notice}"))

    return within_limit


class Echo:
    """Print whole lines, so that ranks don't garble each other.

    When `labelled`, rank 0's lines appear at once and the others' at the end, so the order never varies.
    """

    def __init__(self, labelled: bool) -> None:
        self.labelled = labelled
        self.held: dict[tuple[int, str], str] = {}

    def __call__(self, output: Output) -> None:
        if isinstance(output.data, str):
            text = self.held.get((output.rank, output.kind), "") + output.data
            end = 0 if self.labelled and output.rank else max(text.rfind("\n"), text.rfind("\r")) + 1
            self.held[output.rank, output.kind] = text[end:]
            self._print(output.rank, output.kind, text[:end])

    def finish(self) -> None:
        """Print what was held back."""
        for (rank, kind), text in sorted(self.held.items()):
            self._print(rank, kind, text and text.removesuffix("\n") + "\n")

    def _print(self, rank: int, kind: str, text: str) -> None:
        label = f"[rank {rank}] " * self.labelled
        if text:
            labelled = "".join(label + line for line in text.splitlines(keepends=True))
            print(labelled, end="", file=getattr(sys, kind), flush=True)
