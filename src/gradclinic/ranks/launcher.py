"""Run a function on fresh ranks, and watch them until the run has ended one way or another."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradclinic.ranks import libraries, link, machine, native, parcel, surroundings
from gradclinic.ranks.echo import Echo, limited
from gradclinic.ranks.frames import Frame
from gradclinic.ranks.outcome import (
    BACKGROUND_WORK,
    SIMULTANEOUS_SECONDS,
    Failure,
    Launch,
    Output,
    first_failure,
    whereabouts,
)
from gradclinic.ranks.worker import Job

T = TypeVar("T")

_START_SECONDS = 120.0  # for imports and joining the group, which `timeout` does not count
_SETTLE_SECONDS = 1.5  # after a failure, for the other ranks to reach their own end
_SAVE_SECONDS = 10.0  # after a failure, for background work such as a checkpoint that is being written
_SCRIPT_EXIT_SECONDS = 1.0  # a finished script exits, as under torchrun, so that no peer waits for ever
_QUIET_SECONDS = 15.0  # without a post, before `give_up` is asked

launches = 0  # by this process, so far


def run_ranks(
    fn: Callable[[int], T], ranks: int = 2, timeout: float | None = 60, *, backend: str | None = None
) -> list[T]:
    """Call `fn(rank)` in `ranks` fresh processes that form a process group, and return their results.

    `fn` and what it uses are copied to each rank; tensors in the results come back on the CPU. The backend is
    NCCL if there is a GPU for each rank and gloo otherwise, and `gradclinic.ranks.rank_device()` gives `fn`
    its device. If a rank raises or dies, or `timeout` seconds pass, this raises `RankError`.
    """
    result = launch(fn, ranks, timeout, backend)
    result.raise_failure()
    return result.values


def launch(
    fn: Callable[[int], Any],
    ranks: int = 2,
    timeout: float | None = 60,
    backend: str | None = None,
    join_group: bool = True,
    on_output: Callable[[Output], None] | None = None,
    on_tick: Callable[[], None] | None = None,
    give_up: Callable[[list[list[Any]]], bool] | None = None,
) -> Launch:
    """Like `run_ranks`, but return the whole record of the run and leave a rank's failure in it.

    With `join_group=False`, `fn` is treated like a script under torchrun: it calls `init_process_group`
    itself, and its output is passed on as it comes. `on_output` takes the output in place of this process's
    streams. `on_tick` is called at least ten times a second. `give_up(posts)` is asked whenever the posts dry
    up, and True ends the run as a hang.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the rank, not {type(fn).__name__}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
    backend = machine.choose_backend(ranks, backend)
    function = parcel.pack(fn, f"`{fn.__name__}`" if hasattr(fn, "__name__") else "")
    machine.check_memory(ranks, len(function))
    interface = _loopback_interface()
    environment = {
        **surroundings.environment(),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }
    job = Job(
        function, ranks, backend, join_group, environment, os.getcwd(), surroundings.search_path(), sys.argv
    )
    global launches
    launches += 1
    echo = Echo(labelled=join_group)
    show = limited(on_output or echo) if join_group else on_output or echo
    watch = _Watch(job, timeout or math.inf, show, on_tick or (lambda: None), give_up)
    try:
        with link.borrow() as server:
            watch.run(server)
    finally:
        echo.finish()
    return watch.result()


class _Watch:
    """The launcher's knowledge of one run, built from the server's events."""

    def __init__(
        self,
        job: Job,
        timeout: float,
        on_output: Callable[[Output], None],
        on_tick: Callable[[], None],
        give_up: Callable[[list[list[Any]]], bool] | None,
    ) -> None:
        self.job, self.timeout, self.on_output, self.on_tick = job, timeout, on_output, on_tick
        self.ranks = range(job.ranks)
        self.starting = job.ranks
        self.deadline = time.monotonic() + _START_SECONDS
        self.give_up, self.ask_at = give_up, math.inf
        self.stopping = self.gave_up = False
        self.values: dict[int, bytes] = {}
        self.failures: dict[int, tuple[float, Failure]] = {}
        self.waiting: dict[int, str] = {}  # what a rank whose code has ended is waiting for
        self.ended: set[int] = set()
        self.imported: libraries.Imported | None = None
        self.release_at: dict[int, float] = {}
        self.posts: list[list[Any]] = [[] for _ in self.ranks]
        self.standing: list[tuple[Frame, ...]] = [() for _ in self.ranks]

    def unfinished(self) -> list[int]:
        return [rank for rank in self.ranks if rank not in self.values and rank not in self.failures]

    def time_left(self) -> float:
        """Seconds until the ranks are to be stopped; none if all have ended."""
        if len(self.ended) == self.job.ranks or self.gave_up:
            return 0
        deadline = self.deadline
        if self.failures and BACKGROUND_WORK in self.waiting.values():
            first_failure_at = min(when for when, _ in self.failures.values())
            deadline = max(deadline, first_failure_at + _SAVE_SECONDS)
        return deadline - time.monotonic()

    def run(self, server: link.Link) -> None:
        while not server.get_ready(self.job, 0.1):
            if time.monotonic() > self.deadline:
                raise RuntimeError(f"torch did not load in a new process within {_START_SECONDS:g} s")
            self.on_tick()
        server.busy = True
        server.send("start", self.job)
        try:
            while (left := self.time_left()) > 0:
                now = time.monotonic()
                for rank in [rank for rank, when in self.release_at.items() if when <= now]:
                    del self.release_at[rank]
                    server.send("release", rank)
                if event := server.receive(min(now + 0.1, now + left, *self.release_at.values()) - now):
                    self.handle(*event)
                elif self.give_up and now > self.ask_at:
                    self.ask_at, self.gave_up = math.inf, self.give_up(self.posts)
                self.on_tick()
        except KeyboardInterrupt as interrupt:
            self.stop(server)
            finished = [rank in self.values for rank in self.ranks]
            interrupt.add_note(whereabouts(self.standing, finished, self.waiting))
            raise
        self.stop(server)
        if self.imported and not server.busy:
            server.import_early(self.job, self.imported)

    def stop(self, server: link.Link) -> None:
        self.stopping = True
        server.send("stop", self.unfinished())
        while (event := server.receive(10)) is not None:
            if event[0] == "stopped":
                server.busy = False
                return
            self.handle(*event)

    def handle(self, kind: str, rank: int, *details: Any) -> None:
        now = time.monotonic()
        if kind == "output":
            self.on_output(Output(rank, *details))
        elif kind == "post":
            self.posts[rank].append(_unpack(details[0], rank))
            self.ask_at = now + _QUIET_SECONDS
        elif kind == "running":
            self.starting -= 1
            if not self.starting and not self.failures:
                self.deadline = now + self.timeout
        elif kind == "waiting":
            self.waits(rank, *details)
        elif kind == "raised":
            self.raised(rank, *details)
        elif kind == "ended":
            self.end(rank, *details)
        elif kind == "imported":
            (self.imported,) = details
        elif kind == "exited":
            self.exited(rank, *details)

    def waits(self, rank: int, what: str, stack: tuple[Frame, ...]) -> None:
        if self.failures:  # this rank may have kept the others waiting, so their time to settle starts again
            self.deadline = time.monotonic() + _SETTLE_SECONDS
        self.waiting[rank] = what
        if rank not in self.failures:
            self.standing[rank] = stack

    def raised(self, rank: int, failure: Failure, stack: tuple[Frame, ...]) -> None:
        # If a collective failed after the rank's code had ended, the line that started it is the one to keep.
        self.standing[rank] = self.standing[rank] or stack
        if not self.stopping:
            self.fail(failure)

    def end(self, rank: int, result: bytes | None) -> None:
        """The rank has nothing left to do. Its result is None if it raised."""
        now = time.monotonic()
        self.ended.add(rank)
        if result is not None:
            self.values[rank] = result
            if not self.job.join_group:
                self.release_at[rank] = now + _SCRIPT_EXIT_SECONDS
        elif rank in self.failures:
            when, failure = self.failures[rank]
            # For a moment its connections stay open, so that a peer with the same fault gets there too.
            self.release_at[rank] = now if failure.lost_peer else when + SIMULTANEOUS_SECONDS

    def exited(self, rank: int, status: int, native_output: bytes) -> None:
        text, stack = native.split(native_output)
        self.standing[rank] = self.standing[rank] or stack
        if not self.stopping:
            self.ended.add(rank)
            self.waiting.pop(rank, None)
        if rank in self.unfinished() and not self.stopping:
            if status or self.job.join_group:
                return self.fail(native.crash(rank, status, text))
            self.values[rank] = parcel.pack(None, "")  # a script may end with `os._exit(0)`
        if text:
            self.on_output(Output(rank, "stderr", text))

    def fail(self, failure: Failure) -> None:
        now = time.monotonic()
        if not self.failures:
            self.deadline = now + _SETTLE_SECONDS
        self.failures[failure.rank] = (now, failure)

    def result(self) -> Launch:
        failure = None
        if self.failures:
            failure = first_failure(list(self.failures.values()), self.standing)
        elif stuck := self.unfinished():
            when = f"while starting, after {_START_SECONDS:g}" if self.starting else f"after {self.timeout:g}"
            message = "the ranks hang" if self.gave_up else f"timed out {when} s"
            failure = Failure(stuck[0], "timeout", "", message)
        return Launch(
            backend=self.job.backend,
            values=[_unpack(self.values[rank], rank) if rank in self.values else None for rank in self.ranks],
            posts=self.posts,
            standing=self.standing,
            finished=[rank in self.values for rank in self.ranks],
            failures=[self.failures[rank][1] if rank in self.failures else None for rank in self.ranks],
            failure=failure,
            waiting={rank: what for rank, what in self.waiting.items() if what},
        )


def _unpack(data: bytes, rank: int) -> Any:
    try:
        return parcel.unpack(data, torch.device("cpu"))
    except Exception as error:
        raise parcel.CannotSend(f"what rank {rank} sent back cannot be rebuilt here: {error}") from error


@functools.cache
def _loopback_interface() -> str:
    import psutil

    names = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    return names.get("127.0.0.1", "lo")
