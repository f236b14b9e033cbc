"""What a check tells the learner."""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of a check: true if it passed. It displays itself, and never stops Run All."""

    passed: bool
    reason: str
    table: tuple[tuple[str, ...], ...] = ()  # the first row holds the headings
    remarks: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        widths = [max(map(len, column)) for column in zip(*self.table, strict=True)]
        rows = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in self.table]
        blocks = [
            textwrap.fill(f"{'Passed' if self.passed else 'Not yet'}: {self.reason}", 100),
            "\n".join(rows),
            *(textwrap.fill(remark, 100) for remark in self.remarks),
        ]
        return "\n\n".join(filter(None, blocks))
