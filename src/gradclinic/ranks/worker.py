"""The life of one rank: set the process up, join the group, call the function and report how it went."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch
import torch.distributed as dist

from gradclinic import _torch
from gradclinic._frames import is_users
from gradclinic.ranks import ending, frames, libraries, machine, parcel, preload, this_rank, wire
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


_kept_alive: list[Any] = []


def run(rank: int, job: Job, requests: IO[bytes], messages: IO[bytes]) -> None:
    """Be a rank, and then wait to be killed: no destructor runs, and no peer loses its connection early."""
    this_rank.begin(machine.device_of(rank, job.backend), messages)
    module_count = len(sys.modules)
    try:
        _isolate(job, requests)
        function = _prepare(rank, job)
        this_rank.send("running")
        value = _call(function, rank)
        ending.wait_for_work()
        result = parcel.pack(value, "the result", returning=True)
    except BaseException as error:
        _kept_alive.append(error)
        failure = Failure(
            rank, "raised", type(error).__name__, _message(error), frames.short_traceback(error)
        )
        this_rank.send("raised", failure, frames.stack_of(error))
        ending.wait_for_threads()
        result = None
    ending.run_exit_handlers()
    if (
        rank == 0
        and machine.FORKS
        and job.join_group
        and (imported := libraries.imported_since(module_count))
    ):
        this_rank.send("imported", imported)
    this_rank.send("ended", result)
    while True:
        time.sleep(3600)


def _prepare(rank: int, job: Job) -> Callable[[int], Any]:
    """All that comes before the user's code, and that the timeout does not count."""
    _imitate_launcher(rank, job)
    gpu = this_rank.rank_device() if job.backend == "nccl" else None
    if gpu:
        torch.cuda.set_device(gpu)
    function = parcel.unpack(job.function, gpu)
    # pickle looks classes up in `__main__`, when the user's code saves a model or gathers objects.
    vars(sys.modules["__main__"]).update(parcel.received_classes() | vars(sys.modules["__main__"]))
    if job.join_group:
        dist.init_process_group(machine.GROUP_BACKENDS[job.backend], device_id=gpu)
    _seed(rank)
    return function


def _call(function: Callable[[int], Any], rank: int) -> Any:
    """The function's result; None if it called `sys.exit` without an error."""
    try:
        return function(rank)
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
        return None
    finally:
        if not this_rank.is_rank():
            _exit_forked_child(sys.exception())


def _exit_forked_child(error: BaseException | None) -> None:
    """A process that the user's code forked has run to that code's end. Exit with Python's status for it."""
    status = 0
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        status = error.code or 0
    elif error is not None:
        traceback.print_exception(error)
        status = 1
    ending.flush_streams()
    os._exit(status)


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # the user's own `__str__`
        return "<exception str() failed>"


def adapt_process() -> None:
    """The changes that are the same for every rank. A fork server makes them once, before it forks."""
    this_rank.capture_output()
    warnings.formatwarning = _format_warning
    ending.track_collectives()
    # `init_process_group` has no argument for these options, and makes a store even to join one.
    rendezvous: Any = sys.modules[dist.rendezvous.__module__]
    rendezvous.TCPStore = functools.partial(rendezvous.TCPStore, **machine.STORE_OPTIONS)
    destroy = dist.destroy_process_group

    @functools.wraps(destroy)
    def destroy_but_keep(*args: Any, **kwargs: Any) -> None:
        # Freeing a gloo group joins its threads while holding the GIL, which one of them may be waiting for.
        _kept_alive.extend(_torch.live_process_groups())
        destroy(*args, **kwargs)

    dist.destroy_process_group = destroy_but_keep


def _isolate(job: Job, requests: IO[bytes]) -> None:
    """Arrange for this process to be inspected and killed whole, whatever the user's code does."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    faulthandler.enable(2)
    if hasattr(signal, "SIGUSR2"):
        faulthandler.register(signal.SIGUSR2, 2)
    # DataLoader workers keep sockets in multiprocessing's folder, which a killed process cannot remove.
    vars(multiprocessing.current_process())["_config"]["tempdir"] = job.scratch
    threading.Thread(target=_follow_server, args=(requests, job.scratch), daemon=True).start()


def _imitate_launcher(rank: int, job: Job) -> None:
    """Take on the launcher's present surroundings, and the variables that torchrun would set."""
    adopt_surroundings(job)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        GROUP_RANK="0",
        WORLD_SIZE=str(job.ranks),
        LOCAL_WORLD_SIZE=str(job.ranks),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(job.port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # join the server's store; rank 0 opens none of its own
    )


def adopt_surroundings(job: Job) -> None:
    """Take on the launcher's folder, search path, arguments and environment."""
    os.chdir(job.folder)
    sys.path[:], sys.argv[:] = job.path, job.argv
    wanted = job.environment | libraries.variables_set
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update(wanted)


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
    return f"{category.__name__}: {text}\n{place if is_users(filename) else ''}"


def _follow_server(requests: IO[bytes], scratch: str) -> None:
    for _ in wire.read_all(requests):
        faulthandler.dump_traceback(2)
    shutil.rmtree(scratch, ignore_errors=True)  # the server is dead, so nobody else will
    wire.kill_tree(os.getpid())


def main(channel: int) -> None:
    """Where a spawned rank begins; a forked one goes straight to `run`."""
    requests = os.fdopen(os.dup(0), "rb")
    rank, job = next(wire.read_all(requests))
    adapt_process()
    preload.import_for_every_rank()
    gc.freeze()
    gc.enable()
    run(rank, job, requests, os.fdopen(channel, "wb"))
