"""Inside one rank: set the process up, join the group, call the function and report how it went."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import io
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
import warnings
from dataclasses import dataclass
from typing import IO, Any

import torch
import torch.distributed as dist

from gradclinic import _torch
from gradclinic.ranks import frames, link, machine, parcel
from gradclinic.ranks.outcome import Failure


@dataclass(frozen=True)
class Job:
    """All that a rank needs to know. The server fills in `port` and `scratch`."""

    function: bytes
    ranks: int
    backend: str
    join_group: bool
    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    port: int = 0
    scratch: str = ""


@dataclass(frozen=True)
class _ThisRank:
    pid: int
    device: torch.device
    messages: IO[bytes]


_this: _ThisRank | None = None
_sending = threading.RLock()
_kept_alive: list[Any] = []


def post(record: Any) -> None:
    """Send a record to `Launch.posts` now, so that it survives a crash or a hang later in this rank."""
    send("post", parcel.pack(record, "the posted record", returning=True))


def rank_device() -> torch.device:
    """The device of the calling rank: its own GPU under NCCL, the CPU under gloo."""
    return _this_rank().device


def send(*message: Any) -> None:
    """Send a message to the launcher."""
    with _sending:
        link.write(_this_rank().messages, message)


def _this_rank() -> _ThisRank:
    if _this is None or _this.pid != os.getpid():
        raise RuntimeError("this works only inside a rank: in a %%ddp cell, or a function given to run_ranks")
    return _this


class _Stream(io.RawIOBase):
    """The bytes under `sys.stdout` or `sys.stderr`, sent in order with the rank's other messages."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name, self.descriptor = name, descriptor

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.descriptor

    def write(self, data: Any) -> int:
        if _this is None or _this.pid != os.getpid():
            return os.write(self.descriptor, data)  # a DataLoader worker's message could split the rank's
        if data:
            send("output", self.name, bytes(data).decode(errors="replace"))
        return len(data)


def run(rank: int, job: Job, requests: IO[bytes], messages: IO[bytes]) -> None:
    """Be a rank, and then wait to be killed: no destructor runs, and no peer loses its connection early."""
    global _this
    _this = _ThisRank(os.getpid(), machine.device_of(rank, job.backend), messages)
    try:
        _isolate(job, requests)
        _imitate_launcher(rank, job)
        gpu = _this.device if job.backend == "nccl" else None
        if gpu:
            torch.cuda.set_device(gpu)
        function = parcel.unpack(job.function, gpu)
        # pickle looks classes up in `__main__`, when the user's code saves a model or gathers objects.
        vars(sys.modules["__main__"]).update(parcel.received_classes() | vars(sys.modules["__main__"]))
        if job.join_group:
            dist.init_process_group(job.backend, device_id=gpu)
        _seed(rank)
        send("running")
        value = None
        try:
            value = function(rank)
        except SystemExit as request:
            if request.code not in (None, 0):
                raise
        report: tuple[Any, ...] = ("returned", parcel.pack(value, "the result", returning=True))
    except BaseException as error:
        failure = Failure(rank, "raised", type(error).__name__, str(error), frames.short_traceback(error))
        report = ("raised", failure, frames.stack_of(error))
        _kept_alive.append(error)
    _flush_files()
    send(*report)
    while True:
        time.sleep(3600)


def _isolate(job: Job, requests: IO[bytes]) -> None:
    """Arrange for this process to be heard, inspected and killed whole, whatever the user's code does."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream: Any = _Stream(name, descriptor)
        setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", "\n", write_through=True))
    warnings.formatwarning = _format_warning
    faulthandler.enable(2)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, 2)
    # DataLoader workers keep sockets in multiprocessing's folder, which a killed process cannot remove.
    vars(multiprocessing.current_process())["_config"]["tempdir"] = job.scratch
    threading.Thread(target=_follow_server, args=(requests, job.scratch), daemon=True).start()

    destroy = dist.destroy_process_group

    @functools.wraps(destroy)
    def destroy_but_keep(*args: Any, **kwargs: Any) -> None:
        # Freeing a gloo group joins its threads while holding the GIL, which one of them may be waiting for.
        _kept_alive.extend(_torch.live_process_groups())
        destroy(*args, **kwargs)

    dist.destroy_process_group = destroy_but_keep


def _imitate_launcher(rank: int, job: Job) -> None:
    """Take on the launcher's present surroundings, and the variables that torchrun would set."""
    os.chdir(job.folder)
    sys.path[:], sys.argv[:] = job.path, job.argv
    for name in os.environ.keys() - job.environment.keys():
        del os.environ[name]
    os.environ.update(
        job.environment,
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(job.ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(job.port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # join the server's store; rank 0 opens none of its own
    )


def _seed(rank: int) -> None:
    """Give each rank its own random numbers, the same on every run."""
    random.seed(rank)
    # torch.manual_seed would spend milliseconds on kinds of device that this build does not have.
    torch.default_generator.manual_seed(rank)
    if torch.backends.cuda.is_built():
        torch.cuda.manual_seed_all(rank)
    with contextlib.suppress(ImportError):
        importlib.import_module("numpy.random").seed(rank)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
) -> str:
    text = str(message).partition(" (Triggered internally at ")[0]
    place = f"  at {frames.quote(frames.Frame(filename, lineno, ''))}\n"
    return f"{category.__name__}: {text}\n{place if frames.is_users(filename) else ''}"


def _flush_files() -> None:
    """Write out the files that the user left open, as a normal exit would."""
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError), _sending:
                candidate.flush()


def _follow_server(requests: IO[bytes], scratch: str) -> None:
    for _ in link.read_all(requests):
        faulthandler.dump_traceback(2)
    shutil.rmtree(scratch, ignore_errors=True)  # the server is dead, so nobody else will
    kill_tree(os.getpid())


def kill_tree(pid: int) -> None:
    """Kill a rank and the processes that it started."""
    if hasattr(os, "killpg"):
        try:
            os.killpg(pid, signal.SIGKILL)
        except OSError:  # it has ended, or has yet to found its group
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        return
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def main(channel: int) -> None:
    """Where a spawned rank begins; a forked one goes straight to `run`."""
    requests = os.fdopen(os.dup(0), "rb")
    rank, job = next(link.read_all(requests))
    run(rank, job, requests, os.fdopen(channel, "wb"))
