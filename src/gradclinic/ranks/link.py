"""The launcher's end of the connection to a fork server, and the servers kept warm between launches."""

import atexit
import contextlib
import dataclasses
import os
import queue
import re
import subprocess
import tempfile
import threading
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from gradclinic.ranks import libraries, surroundings, wire

if TYPE_CHECKING:
    from gradclinic.ranks.worker import Job


class Link:
    """A running fork server. It serves one launch at a time, and exits when this end is closed."""

    def __init__(self) -> None:
        self.settings = surroundings.torch_settings()
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the link)
        self.process = subprocess.Popen(
            wire.python_command("gradclinic.ranks.server", surroundings.search_path()),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=surroundings.environment() | surroundings.SERVER_ONLY,
            # An interrupt is for the launcher, which then stops the ranks in good order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        assert self.process.stdin and self.process.stdout
        self.commands, self.replies = self.process.stdin, self.process.stdout
        self.ready = self.busy = self.closed = False
        # The environment variables that the server's libraries read as they were imported, with their values.
        self.assumed: dict[str, str | None] = {}
        self.ever_assumed: set[str] = set()
        self.importing = ""
        self.refused: set[str] = set()  # packages that the server must not import
        # A thread reads, so that an interrupt never lands inside a message. The bound slows a flood.
        self.events: queue.Queue[tuple[Any, ...]] = queue.Queue(256)
        threading.Thread(target=self._read, name="gradclinic-ranks", daemon=True).start()
        _links.add(self)

    def _read(self) -> None:
        with self.replies:
            for event in wire.read_all(self.replies):
                if not self.closed:
                    self.events.put(event)
        self.events.put(("lost",))

    def send(self, *command: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            wire.write(self.commands, command)

    def receive(self, seconds: float) -> tuple[Any, ...] | None:
        """The next event, or None if there is none in time."""
        try:
            event = self.events.get(timeout=max(seconds, 0))
        except queue.Empty:
            return None
        if event[0] == "lost" or (event[0] == "ready" and self.busy):
            self.log.seek(0)
            said = self.log.read().decode(errors="replace")[-2000:]
            raise RuntimeError(f"the process that starts the ranks died; the next launch replaces it\n{said}")
        return event

    def get_ready(self, job: "Job", seconds: float) -> bool:
        """Wait a little for the server to be able to start this job, and say whether it is."""
        while event := self.receive(0 if self.ready else seconds):
            if event[0] == "importing":
                self.importing = event[1]
            elif event[0] == "ready":
                self._became_ready(event[1])
        if self.ready and self._assumes_too_much(job):
            self.ready = False
            self.send("forget", None)
        return self.ready

    def _became_ready(self, assumed: dict[str, str | None] | None) -> None:
        """`assumed` is None if the server now has no libraries but torch."""
        if assumed is None:
            self.refused.add(self.importing)
            self.assumed = {}
        else:
            self.assumed |= assumed
            self.ever_assumed |= assumed.keys()
        self.ready, self.importing = True, ""

    def _assumes_too_much(self, job: "Job") -> bool:
        """Whether a variable that the libraries have read has changed since, or the job's code may set it."""
        if any(job.environment.get(name) != value for name, value in self.assumed.items()):
            return True
        return _may_set(job, self.assumed)

    def import_early(self, job: "Job", imported: libraries.Imported) -> None:
        """Have the server import, in the background, what a rank of this job imported."""
        modules = [name for name in imported.modules if libraries.package_of(name) not in self.refused]
        if len(modules) >= libraries.WORTH_IT and not _may_set(job, self.ever_assumed):
            self.ready = False
            without_code = dataclasses.replace(job, function=b"")
            self.send("import", (without_code, dataclasses.replace(imported, modules=modules)))

    def close(self) -> None:
        """End the server and whatever ranks it has."""
        self.closed = True
        _links.discard(self)
        while not self.events.empty():
            self.events.get()
        if not self.ready:
            wire.kill_tree(self.process.pid)  # still importing, so it has no ranks and is not listening
        with contextlib.suppress(OSError):
            self.commands.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.log.close()


def _may_set(job: "Job", variables: Collection[str]) -> bool:
    """Whether the job's packed code mentions both `environ` and one of these variables."""
    if not variables or b"environ" not in job.function:
        return False
    names = b"|".join(re.escape(os.fsencode(name)) for name in variables)
    return re.search(rb"(?<!\w)(" + names + rb")", job.function) is not None


_links: set[Link] = set()
_idle: list[Link] = []


def warm_up() -> None:
    """Start a server for the next launch, if there is none. It gets ready in the background."""
    if not _links:
        _idle.append(Link())


@contextlib.contextmanager
def borrow() -> Iterator[Link]:
    """Lend a warm server, or a new one. One that is handed back in the middle of a launch is closed."""
    try:
        link = _idle.pop()
    except IndexError:
        link = Link()
    if link.process.poll() is not None or link.settings != surroundings.torch_settings():
        link.close()
        link = Link()
    try:
        yield link
    finally:
        if link.busy or _idle:
            link.close()
        else:
            _idle.append(link)


@atexit.register
def shut_down() -> None:
    """Close every server."""
    _idle.clear()
    for link in list(_links):
        link.close()


def _disown() -> None:
    # A fork of the launcher (a DataLoader worker, say) must not hold a server open or talk over its parent.
    for link in _links:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), link.commands.fileno())
    _links.clear()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
