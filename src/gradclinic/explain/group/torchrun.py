"""Join the ranks' records under the user's own torchrun, where no launcher of ours is listening.

Records go into the key-value store of torchrun's agent. It outlives a rank that crashes, reaches every
node, and is no collective: a rank never waits in it for another.
"""

import os
import pickle
import signal
import threading
import time
from collections.abc import Callable
from io import BytesIO
from typing import Any

import torch.distributed as dist

from gradclinic.explain.group.logs import (
    HANG,
    QUIET_SECONDS,
    SETTLE_SECONDS,
    Ending,
    Group,
    Logs,
    Terminated,
    proves_hang,
)
from gradclinic.explain.report import Report


class Torchrun:
    """One rank's share. The first rank to fail publishes the report; if none does, the last to finish."""

    def __init__(self, publish: Callable[[Logs, Ending | None], int]) -> None:
        """`publish(logs, ending)` makes the report for all ranks, and returns the exit status."""
        self._publish = publish
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        client = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        attempt = os.environ["TORCHELASTIC_RUN_ID"], os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._store: Any = dist.PrefixStore(f"gradclinic/{attempt}", client)
        self._sent = 0
        self._ended = threading.Event()
        # torchrun ends the surviving ranks with SIGTERM, and one of them has to tell the story.
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            _on_sigterm(_terminated)
        threading.Thread(target=self._watch, name="gradclinic-explain", daemon=True).start()

    def send(self, record: Any) -> None:
        self._sent += 1
        if isinstance(record, Report):
            _on_sigterm(signal.SIG_IGN)
        self._store.append(f"log/{self._rank}", pickle.dumps(record))

    def finish(self, own: Report) -> int:
        """Do this rank's part of the reporting, and return its exit status."""
        self._ended.set()
        try:
            return self._report(own)
        finally:
            _on_sigterm(signal.SIG_DFL)

    def _report(self, own: Report) -> int:
        ended = self._store.add("ended", 1)
        if own.error is None:
            last = ended == self._size and self._first_to("publish")
            return self._publish(self._logs(), None) if last else 0
        if self._first_to("publish"):
            deadline = time.monotonic() + SETTLE_SECONDS
            while self._store.add("ended", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.05)
            logs = self._logs()
            rank, error = Group(logs).first_real_error() or (self._rank, own.error)
            self._publish(logs, Ending(rank, error, hang=error.type == Terminated.__name__))
        return 1

    def _watch(self) -> None:
        """Report a hang while it lasts. Ending it is left to the user's own timeout."""
        seen = -1
        while not self._ended.wait(QUIET_SECONDS / 2):
            if seen == self._sent and proves_hang(logs := self._logs()):
                if self._first_to("report the hang"):
                    self._publish(logs, Ending(self._rank, HANG, hang=True))
                return
            seen = self._sent

    def _first_to(self, task: str) -> bool:
        return self._store.add(task, 1) == 1

    def _logs(self) -> list[list[Any]]:
        logs: list[list[Any]] = [[] for _ in range(self._size)]
        for rank, log in enumerate(logs):
            data = self._store.get(f"log/{rank}") if self._store.check([f"log/{rank}"]) else b""
            stream = BytesIO(data)
            while stream.tell() < len(data):
                log.append(pickle.load(stream))
        return logs


def _on_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():  # no other may set one
        signal.signal(signal.SIGTERM, handler)


def _terminated(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated("stopped by SIGTERM")
