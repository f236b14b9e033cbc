"""The recording of one process under `gradclinic explain`, and its share of the reporting."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradclinic.explain import across_processes, across_ranks
from gradclinic.explain.findings import UNKNOWN, Watched
from gradclinic.explain.group import logs, lookout
from gradclinic.explain.group.folder import Process, jobs
from gradclinic.explain.group.logs import proves_hang
from gradclinic.explain.group.torchrun import Torchrun
from gradclinic.explain.record.events import Backward, Listener
from gradclinic.explain.report import Report
from gradclinic.explain.session import Session

_EARLY = "this is reported at once, because the script's own process may now be aborted or killed."


class UnderTorchrun:
    """A rank of the user's own torchrun."""

    def __init__(self, publish: Callable[[Report], int]) -> None:
        self._torchrun = Torchrun(lambda records, ending: publish(across_ranks.join(records, ending)))
        self.session = Session(send=self._torchrun.send, whole_run=True)
        self.session.__enter__()

    def stop(self, error: BaseException | None) -> None:
        self.session.__exit__(type(error), error, None)

    def publish(self) -> int:
        return self._torchrun.finish(self.session.report)


class Followed(Listener):
    """The script's own process, or one that it has started. Their records meet in a folder."""

    def __init__(self, folder: Path, script_pid: int, publish: Callable[[Report], int]) -> None:
        self._folder, self._script_pid, self._publish = folder, script_pid, publish
        self._lookout = lookout.Lookout(folder, script_pid, self._publish_for)
        self.session = Session(send=self._send, whole_run=True, follows_processes=True)
        self.session.__enter__()
        self.session.listen(self)

    def before_backward(self, backward: Backward) -> None:
        """Leave a sign of life, so that a process that trains and is then killed is known to be missing."""
        if not self._lookout.writer.has_written:
            self._send(Watched())

    def _send(self, record: Any) -> None:
        is_idle_helper = os.getpid() != self._script_pid and not self._lookout.writer.has_written
        if not (is_idle_helper and isinstance(record, Report) and _has_nothing_to_tell(record)):
            self._lookout.send(record)

    def stop(self, error: BaseException | None) -> None:
        self.session.__exit__(type(error), error, None)
        self._lookout.end(failed=self.session.report.error is not None)

    def publish(self) -> int:
        """In the script's process, once it has stopped: report for all, and return the exit status."""
        patience = logs.SETTLE_SECONDS if self.session.report.error else logs.QUIET_SECONDS
        deadline = time.monotonic() + patience
        # Nothing waits for the ranks that a script has started beside itself, so they may end a little later.
        while any(rank.is_at_work for job in jobs(self._lookout.reader.read()) for rank in job):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        processes = self._lookout.reader.read()
        status = self._publish_for(processes, True)
        for job in jobs(processes):
            if proves_hang([rank.records for rank in job]):
                lookout.stop(job)
        return status

    def _publish_for(self, processes: list[Process], is_final: bool) -> int:
        report = across_processes.join(processes, self._script_pid)
        if is_final:
            shutil.rmtree(self._folder, ignore_errors=True)
        else:
            report.notes.append(_EARLY)
        return self._publish(report)


def _has_nothing_to_tell(report: Report) -> bool:
    """True of a helper that neither trained nor failed in the user's code."""
    return not any(finding.kind != UNKNOWN or finding.spans for finding in report.findings)
