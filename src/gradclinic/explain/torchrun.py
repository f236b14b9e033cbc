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

from gradclinic.explain import joined
from gradclinic.explain.report import Error, Report

QUIET_SECONDS = 15.0  # without a collective, after which a rank looks for proof of a hang
_SETTLE_SECONDS = 2.0  # after a failure, for the other ranks to reach their own end


class Torchrun:
    """One rank's share. The first rank to fail publishes the report; if none does, the last to finish."""

    @staticmethod
    def is_running() -> bool:
        return (
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "TORCHELASTIC_RUN_ID" in os.environ
        )

    def __init__(self, publish: Callable[[Report], int]) -> None:
        self._publish = publish
        self._rank, self._size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        client = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
        attempt = os.environ["TORCHELASTIC_RUN_ID"], os.environ.get("TORCHELASTIC_RESTART_COUNT")
        self._store: Any = dist.PrefixStore(f"gradclinic/{attempt}", client)
        self._sent = 0
        self._ended = threading.Event()

    def __enter__(self) -> "Torchrun":
        # torchrun ends the surviving ranks with SIGTERM, and one of them has to tell the story.
        self._handler = signal.signal(signal.SIGTERM, _terminated)
        threading.Thread(target=self._watch, name="gradclinic-explain", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        signal.signal(signal.SIGTERM, self._handler)

    def send(self, record: Any) -> None:
        self._sent += 1
        if isinstance(record, Report):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        self._store.append(f"log/{self._rank}", pickle.dumps(record))

    def finish(self, own: Report) -> int:
        """Do this rank's part of the reporting, and return its exit status."""
        self._ended.set()
        ended = self._store.add("ended", 1)
        if own.error is None:
            last = ended == self._size and self._first_to("publish")
            return self._publish(joined.join(self._logs(), None)) if last else 0
        if self._first_to("publish"):
            deadline = time.monotonic() + _SETTLE_SECONDS
            while self._store.add("ended", 0) < self._size and time.monotonic() < deadline:
                time.sleep(0.05)
            logs = self._logs()
            errors = [(r, log[-1].error) for r, log in enumerate(logs) if log and isinstance(log[-1], Report)]
            real = [
                (r, e) for r, e in errors if e and e.type != "Terminated" and not joined.is_communication(e)
            ]
            rank, error = real[0] if real else (self._rank, own.error)
            self._publish(joined.join(logs, joined.Ending(rank, error, hang=error.type == "Terminated")))
        return 1

    def _watch(self) -> None:
        """Report a hang while it lasts. Ending it is left to the user's own timeout."""
        seen = -1
        while not self._ended.wait(QUIET_SECONDS / 2):
            if seen == self._sent and joined.proves_hang(logs := self._logs()):
                if self._first_to("report the hang"):
                    ending = joined.Ending(self._rank, Error("timeout", "the ranks hang"), hang=True)
                    self._publish(joined.join(logs, ending))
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


class Terminated(BaseException):
    """torchrun stopped this rank, as it does when another has failed."""


def _terminated(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise Terminated("stopped by SIGTERM")
