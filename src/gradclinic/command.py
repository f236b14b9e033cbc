"""`gradclinic explain`: run a program alone, on ranks or under torchrun, and publish the report.

Whatever needs torch is imported late, so that a script that runs in this process can be the one to import it.
"""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gradclinic import as_main, as_notebook, children
from gradclinic._frames import OWN_FOLDER, is_users
from gradclinic.explain.findings import Error
from gradclinic.explain.report import Report
from gradclinic.publisher import Publisher

if TYPE_CHECKING:
    from gradclinic.explain.processes import Followed, UnderTorchrun


def explain_script(
    script: str,
    arguments: Sequence[str] = (),
    ranks: int | None = None,
    timeout: float | None = None,
    json_path: Path | None = None,
    is_module: bool = False,
) -> int:
    """Run a script, a notebook or a module, print the report, and return the exit status."""
    try:
        main = _program(script, list(arguments), is_module)
        _check_options(script, ranks, timeout, json_path)
    except ValueError as wrong:
        print(f"gradclinic explain: {wrong}", file=sys.stderr)
        return 2
    publisher = Publisher(json_path)
    try:
        if main.func is as_main.run:
            as_main.compile_script(script)
    except (SyntaxError, ValueError) as error:
        print(f"gradclinic explain: {script} is not valid Python", file=sys.stderr)
        sys.stderr.writelines(traceback.format_exception_only(error))
        return publisher.publish(Report(Error(type(error).__name__, str(error))))
    if ranks is not None:
        return publisher.publish(_run_on_ranks(main, ranks, timeout))
    if _is_under_torchrun():
        return _Recording(publisher, None).run(main)
    with children.followed(publisher) as folder:
        return _Recording(publisher, folder).run(main)


def _is_under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "TORCHELASTIC_RUN_ID" in os.environ


def _program(name: str, arguments: list[str], is_module: bool) -> "functools.partial[None]":
    """What to call to run the user's program. A wrong name is refused before anything has spent any time."""
    if is_module:
        as_main.check_module(name)
        return functools.partial(as_main.run_module, name, arguments)
    try:
        Path(name).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if not name.lower().endswith(".ipynb"):
        return functools.partial(as_main.run, name, arguments)
    if arguments:
        raise ValueError(f"a notebook takes no arguments, and options go before it: {' '.join(arguments)}")
    as_notebook.read_cells(name)
    return functools.partial(as_notebook.run, name)


def _check_options(script: str, ranks: int | None, timeout: float | None, json_path: Path | None) -> None:
    if timeout is not None and ranks is None:
        raise ValueError("--timeout applies only with --ranks")
    if ranks is not None and _is_under_torchrun():
        raise ValueError("torchrun has already started the ranks; leave --ranks out")
    if ranks is not None:
        from gradclinic.ranks import machine

        machine.check_memory(ranks, 0)
    if json_path is None:
        return
    if json_path.exists() and os.path.exists(script) and json_path.samefile(script):
        raise ValueError(f"--json would overwrite the script {script}")
    if json_path.is_dir() or not os.access(json_path if json_path.exists() else json_path.parent, os.W_OK):
        raise ValueError(f"cannot write {json_path}: it must be a file, in a folder that can be written to")


def _run_on_ranks(main: Callable[[int], None], ranks: int, timeout: float | None) -> Report:
    from gradclinic.explain.group.logs import proves_hang
    from gradclinic.ranks import RankError, launch
    from gradclinic.script import recorded, report_of

    script = recorded(main, is_script=True)
    run = launch(script, ranks, timeout, "gloo", join_group=False, give_up=proves_hang)
    try:
        run.raise_failure()
    except RankError as error:
        if run.failure and run.failure.how != "raised":  # or the traceback in the notes says the same
            print(error, file=sys.stderr)
        for note in getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)
    return report_of(run)


class _Recording:
    """A script that runs in this process, and is recorded from the moment that it has imported torch."""

    def __init__(self, publisher: Publisher, folder: Path | None) -> None:
        """`folder` is where the script's processes leave their records; None under torchrun."""
        self._publisher, self._folder = publisher, folder
        self._recording: Followed | UnderTorchrun | None = None
        self._launches = _launches()

    def run(self, main: Callable[[], None]) -> int:
        pid, leftovers, failure = os.getpid(), as_main.Leftovers(), None
        with as_main.OnceTorchIsImported(self._start), as_main.BeforeHardExit(self._at_hard_exit):
            try:
                main()
            except BaseException as error:
                failure = error
            status = _end_as_python_does(failure, is_recorded=self._recording is not None)
            if os.getpid() != pid:  # a child that the script has forked
                return status
            leftovers.wait_for_all()
        with contextlib.suppress(Exception):  # it may be None, closed, or any object with a `write`
            sys.stdout.flush()
        return self._finish(failure)

    def _at_hard_exit(self, status: int) -> int:
        return self._finish(SystemExit(status))

    def _start(self) -> None:
        from gradclinic.explain.processes import Followed, UnderTorchrun

        publish = self._publisher.publish
        self._recording = (
            Followed(self._folder, os.getpid(), publish) if self._folder else UnderTorchrun(publish)
        )

    def _finish(self, error: BaseException | None) -> int:
        if self._recording is None:  # the script never imported torch
            self._start()
        assert self._recording is not None
        if _launches() > self._launches:
            self._recording.session.leave_out("the ranks of `%%ddp` or `run_ranks`")
        self._recording.stop(error)
        return self._recording.publish()


def _launches() -> int:
    """How often this process has started ranks through this library, which keeps them to itself."""
    return getattr(sys.modules.get("gradclinic.ranks.launcher"), "launches", 0)


def _end_as_python_does(error: BaseException | None, is_recorded: bool) -> int:
    """Print what Python prints when a script ends in this way, and return Python's exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    if is_recorded:
        from gradclinic.explain.record import detours

        detours.clean_traceback(error)
    trace: Any = error.__traceback__
    while trace is not None and _only_runs_the_program(trace.tb_frame):
        trace = trace.tb_next
    sys.excepthook(type(error), BaseException.with_traceback(error, trace), trace)
    return 1


def _only_runs_the_program(frame: Any) -> bool:
    file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
    return file.startswith(OWN_FOLDER) or (module.startswith("IPython.") and not is_users(file))
