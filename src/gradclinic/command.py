"""`gradclinic explain`: run a script alone, on ranks or under torchrun, and publish the report.

Whatever needs torch is imported late, so that a script that runs in this process can be the one to import it.
"""

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from gradclinic import as_main
from gradclinic._frames import OWN_FOLDER
from gradclinic.explain.findings import Error
from gradclinic.explain.report import Report

if TYPE_CHECKING:
    from gradclinic.explain.group.torchrun import Torchrun
    from gradclinic.explain.session import Session

Publish = Callable[[Report], int]  # shows and stores a report, and returns the exit status


def explain_script(
    script: str,
    arguments: Sequence[str] = (),
    ranks: int | None = None,
    timeout: float | None = None,
    json_path: Path | None = None,
) -> int:
    """Run the script, print the report, and return the exit status."""
    try:
        _check_call(script, ranks, timeout, json_path)
    except ValueError as wrong:
        print(f"gradclinic explain: {wrong}", file=sys.stderr)
        return 2
    # The script may change the folder and replace the streams.
    publish = functools.partial(_publish, Path.cwd(), json_path and json_path.absolute(), sys.stderr)
    try:
        as_main.compile_script(script)
    except (SyntaxError, ValueError) as error:
        print(f"gradclinic explain: {script} is not valid Python", file=sys.stderr)
        sys.stderr.writelines(traceback.format_exception_only(error))
        return publish(Report(Error(type(error).__name__, str(error))))
    main = functools.partial(as_main.run, script, list(arguments))
    if ranks is not None:
        return publish(_run_on_ranks(main, ranks, timeout))
    return _Recording(publish).run(main)


def _is_under_torchrun() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and "TORCHELASTIC_RUN_ID" in os.environ


def _check_call(script: str, ranks: int | None, timeout: float | None, json_path: Path | None) -> None:
    """Refuse a wrong call before the script has spent any time."""
    try:
        Path(script).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {script}: {error.strerror}") from None
    if timeout is not None and ranks is None:
        raise ValueError("--timeout applies only with --ranks")
    if ranks is not None and _is_under_torchrun():
        raise ValueError("torchrun has already started the ranks; leave --ranks out")
    if ranks is not None:
        from gradclinic.ranks import machine

        machine.check_memory(ranks, 0)
    if json_path is None:
        return
    if json_path.exists() and json_path.samefile(script):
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

    def __init__(self, publish: Publish) -> None:
        self._publish = publish
        self._session: Session | None = None
        self._torchrun: Torchrun | None = None

    def run(self, main: Callable[[], None]) -> int:
        pid, failure = os.getpid(), None
        try:
            with as_main.OnceTorchIsImported(self._start), as_main.BeforeHardExit(self._at_hard_exit):
                main()
        except BaseException as error:
            failure = error
        is_forked_child = os.getpid() != pid
        report = Report() if is_forked_child else self._stop(failure)
        status = _end_as_python_does(failure)
        if is_forked_child:
            return status
        with contextlib.suppress(Exception):  # it may be None, closed, or any object with a `write`
            sys.stdout.flush()
        return self._finish(report)

    def _at_hard_exit(self, status: int) -> int:
        return self._finish(self._stop(SystemExit(status)))

    def _start(self) -> None:
        from gradclinic.explain import across_ranks
        from gradclinic.explain.group.torchrun import Torchrun
        from gradclinic.explain.session import Session

        if _is_under_torchrun():
            self._torchrun = Torchrun(lambda logs, ending: self._publish(across_ranks.join(logs, ending)))
        self._session = Session(send=self._torchrun.send if self._torchrun else None, add_note=False)
        self._session.__enter__()

    def _stop(self, error: BaseException | None) -> Report:
        if self._session is None:  # the script never imported torch
            self._start()
        assert self._session is not None
        self._session.__exit__(type(error), error, None)
        return self._session.report

    def _finish(self, report: Report) -> int:
        return self._torchrun.finish(report) if self._torchrun else self._publish(report)


def _end_as_python_does(error: BaseException | None) -> int:
    """Print what Python prints when a script ends in this way, and return Python's exit status."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int | None):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    trace: Any = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(OWN_FOLDER):
        trace = trace.tb_next
    sys.excepthook(type(error), BaseException.with_traceback(error, trace), trace)
    return 1


def _publish(folder: Path, json_path: Path | None, stderr: TextIO, report: Report) -> int:
    report = report.relative_to(folder)
    if json_path is not None:
        json_path.write_text(report.to_json(), encoding="utf-8")
    if report.findings or report.error is None:
        with contextlib.suppress(Exception):
            sys.stderr.flush()  # a replacement may still hold the traceback
        try:
            print(f"\n{report}", file=stderr, flush=True)
        except ValueError:  # the script has closed the stream, or taken its buffer
            os.write(2, f"\n{report}\n".encode(errors="backslashreplace"))
    return int(bool(report.error or report.findings))
