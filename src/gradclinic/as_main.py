"""Run a script in this process as `python script.py` would. Nothing here imports torch."""

import builtins
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from gradclinic._frames import claim


def compile_script(script: str) -> types.CodeType:
    # From bytes, so that Python itself deals with a BOM, a coding line and line ends.
    return compile(Path(script).read_bytes(), os.path.abspath(script), "exec", dont_inherit=True)


def run(script: str, arguments: Sequence[str], rank: int = 0) -> None:
    """Set the interpreter up for the script, and run it. It stays so, for threads and exit handlers."""
    code = compile_script(script)
    module = types.ModuleType("__main__")
    loader = SourceFileLoader("__main__", code.co_filename)
    vars(module).update(__file__=code.co_filename, __loader__=loader, __cached__=None, __builtins__=builtins)
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    sys.modules["__main__"], sys.argv[:] = module, [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[:1] = [os.path.dirname(os.path.realpath(script))]
    claim(code.co_filename)
    exec(code, vars(module))


class BeforeHardExit:
    """Has `os._exit(status)` in this process call `last_words(status)` first, and exit with its result.

    It is a class because `contextlib.contextmanager` fails on an exception that is a frozen dataclass.
    """

    def __init__(self, last_words: Callable[[int], int]) -> None:
        self._last_words = last_words
        self._hard_exit, self._pid = os._exit, os.getpid()

    def __enter__(self) -> None:
        os._exit = self._exit  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        os._exit = self._hard_exit

    def _exit(self, status: int) -> None:
        try:
            if os.getpid() == self._pid and os._exit is not self._hard_exit:
                status = self._last_words(status)
        finally:
            self._hard_exit(status)


class OnceTorchIsImported:
    """Calls `start()` as soon as the script has imported torch, so that variables set before that count.

    It is a finder on `sys.meta_path` that only watches. It also waits for any of our own modules that the
    script is in the middle of importing, since `start` may need them whole.
    """

    def __init__(self, start: Callable[[], None]) -> None:
        self._start = start
        self._finding = False
        self._importing = 0

    def __enter__(self) -> None:
        if "torch" in sys.modules:
            self._start()
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._finding or not (name == "torch" or name.startswith("gradclinic.")):
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            vars(spec.loader)["exec_module"] = self._execute
        return spec

    def _execute(self, module: Any) -> None:
        loader = module.__spec__.loader
        del vars(loader)["exec_module"]
        self._importing += 1
        try:
            loader.exec_module(module)
        finally:
            self._importing -= 1
        if not self._importing and "torch" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self._start()
