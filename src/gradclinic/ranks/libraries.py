"""Have the fork server import the libraries that ranks were seen to import, so that later ranks need not.

Ranks stay fresh: they get each library as its import left it, and nothing that an earlier rank did to it.
A library is left to the ranks if importing it early could make a difference: if it starts a thread, keeps
a file open, imports the user's code, or reads an environment variable that is different in a rank.
"""

import contextlib
import importlib
import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gradclinic._frames import is_users
from gradclinic.ranks import surroundings

WORTH_IT = 20  # modules; fewer take a rank only milliseconds
_LONGEST_IMPORT_SECONDS = 120

# In the server and its ranks: the variables that the imports have set.
variables_set: dict[str, str] = {}


@dataclass(frozen=True)
class Imported:
    """The library modules that a rank imported for itself, in order, and its environment at the end."""

    modules: list[str]
    environment: dict[str, str]


def imported_since(count: int) -> Imported | None:
    """In a rank that began with `count` modules: what it has imported, if that is worth importing early."""
    modules = [name for name, file in _files_since(count).items() if not is_users(file)]
    return Imported(modules, dict(os.environ)) if len(modules) >= WORTH_IT else None


def import_early(imported: Imported, announce: Callable[[str], None]) -> set[str] | None:
    """In the server: import the modules, and return the environment variables that they read or set.

    Returns None if this process is no longer fit to start ranks. `announce(package)` has then been
    called last with the package to blame, as it has if an import ends the process.
    """
    held, environment = _held(), dict(os.environ)
    readers: dict[str, str] = {}  # for each variable, the first package to read it
    package = ""
    signal.alarm(_LONGEST_IMPORT_SECONDS)
    with _watching_environment(lambda variable: readers.setdefault(variable, package)):
        for module in imported.modules:
            if module in sys.modules:
                continue
            if package != package_of(module):
                announce(package := package_of(module))
            count = len(sys.modules)
            try:
                importlib.import_module(module)
            except BaseException:  # it may need the process group, say
                return None
            if _has_more_than(*held) or any(map(is_users, _files_since(count).values())):
                return None
    signal.alarm(0)
    for variable, reader in readers.items():
        differs = os.environ.get(variable) != imported.environment.get(variable)
        if differs and variable not in surroundings.SERVER_ONLY:
            announce(reader)
            return None
    variables_set.update(os.environ.items() - environment.items())
    return {*readers, *variables_set}


def package_of(module: str) -> str:
    """The top-level package of a module."""
    return module.partition(".")[0]


def _files_since(count: int) -> dict[str, str]:
    """The file of each module after the first `count`. An alias or a made-up module has none."""
    # From the end, because a fork copies every page on which it touches an object.
    newest_first = list(itertools.islice(reversed(sys.modules.items()), max(len(sys.modules) - count, 0)))
    files = {}
    for name, module in reversed(newest_first):
        # Some modules compute their attributes, and would import more if they were asked.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec is not None and spec.name == name and spec.has_location:
            files[name] = spec.origin
    return files


def _has_more_than(threads: set[int], files: int) -> bool:
    threads_now, files_now = _held()
    return bool(threads_now - threads) or files_now > files


def _held() -> tuple[set[int], int]:
    """What a fork would lose or share: threads, of which CUDA starts some, and the number of open files."""
    import psutil

    process = psutil.Process()
    return {thread.id for thread in process.threads()}, process.num_fds()


@contextlib.contextmanager
def _watching_environment(on_read: Callable[[str], Any]) -> Iterator[None]:
    kind: Any = type(os.environ)
    read = kind.__getitem__

    def read_and_tell(environment: Mapping[Any, Any], name: str | bytes) -> Any:
        on_read(os.fsdecode(name))
        return read(environment, name)

    kind.__getitem__ = read_and_tell
    try:
        yield
    finally:
        kind.__getitem__ = read
