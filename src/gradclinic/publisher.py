"""Show the command's report, store it, and say what the exit status is."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

from gradclinic.explain.report import Report


class Publisher:
    """Made before the script runs, since the script may change the folder and replace the streams."""

    def __init__(self, json_path: Path | None) -> None:
        self.pid = os.getpid()
        self.folder, self.json_path = Path.cwd(), json_path and json_path.absolute()
        self._stderr = sys.stderr

    def save(self, folder: Path) -> None:
        """Let the script's other processes publish too, should this one be unable to."""
        (folder / "publisher").write_bytes(pickle.dumps((self.pid, self.folder, self.json_path)))

    @classmethod
    def load(cls, folder: Path) -> "Publisher":
        publisher = cls(None)
        publisher.pid, publisher.folder, publisher.json_path = pickle.loads(
            (folder / "publisher").read_bytes()
        )
        return publisher

    def publish(self, report: Report) -> int:
        report = report.relative_to(self.folder)
        if self.json_path is not None:
            self.json_path.write_text(report.to_json(), encoding="utf-8")
        if report.findings or report.error is None:
            with contextlib.suppress(Exception):
                sys.stderr.flush()  # a replacement may still hold the traceback
            try:
                print(f"\n{report}", file=self._stderr, flush=True)
            except ValueError:  # the script has closed the stream, or taken its buffer
                os.write(2, f"\n{report}\n".encode(errors="backslashreplace"))
        return int(bool(report.error or report.findings))
