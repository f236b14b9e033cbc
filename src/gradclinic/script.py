"""Front ends of `explain` that own a whole run: a script, a script's ranks, or a function's ranks."""

import builtins
import functools
import os
import sys
import traceback
import types
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from gradclinic._frames import claim, is_users
from gradclinic.explain import joined, sites
from gradclinic.explain.report import Error, Report
from gradclinic.explain.session import Session
from gradclinic.explain.torchrun import Torchrun
from gradclinic.ranks import Launch, RankError, launch, machine, post


def explain_ranks(
    fn: Callable[[int], Any], ranks: int = 2, timeout: float | None = 60, backend: str | None = None
) -> Report:
    """Run `fn(rank)` as `run_ranks` does, and return one report for all ranks. A rank's failure is in it."""
    report = report_of(launch(recorded(fn), ranks, timeout, backend, give_up=joined.proves_hang))
    report.cell = sites.cell_of(sys._getframe(1))
    return report


def recorded(fn: Callable[[int], Any]) -> Callable[[int], Any]:
    """`fn`, made to send its records to the launcher as it goes."""
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the rank, not {type(fn).__name__}")
    return functools.partial(_run_recorded, fn)


def _run_recorded(fn: Callable[[int], Any], rank: int) -> Any:
    with Session(send=post):
        return fn(rank)


def report_of(run: Launch) -> Report:
    """Join what the ranks of a `recorded` function sent."""
    failure = run.failure
    if failure is None:
        return joined.join(run.posts, None)
    users = [[frame for frame in stack if is_users(frame.file)] for stack in run.standing]
    standing = [sites.Site(*stack[-1]) if stack else None for stack in users]
    error = Error(failure.type or failure.how, failure.message)
    return joined.join(run.posts, joined.Ending(failure.rank, error, failure.how == "timeout", standing))


def explain_script(
    script: str,
    arguments: Sequence[str] = (),
    ranks: int | None = None,
    timeout: float | None = None,
    json_path: Path | None = None,
) -> int:
    """`gradclinic explain`: run the script, print the report, and return the exit status."""
    try:
        _check_call(script, ranks, timeout, json_path)
    except ValueError as wrong:
        print(f"gradclinic explain: {wrong}", file=sys.stderr)
        return 2
    publish = functools.partial(_publish, Path.cwd(), json_path and json_path.absolute())
    main = functools.partial(_run_as_main, script, list(arguments))
    try:
        _compile(script)
    except (SyntaxError, ValueError) as error:
        print(f"gradclinic explain: {script} is not valid Python", file=sys.stderr)
        sys.stderr.writelines(traceback.format_exception_only(error))
        return publish(Report(Error(type(error).__name__, str(error))))
    if ranks is not None:
        run = launch(recorded(main), ranks, timeout, "gloo", join_group=False, give_up=joined.proves_hang)
        try:
            run.raise_failure()
        except RankError as error:
            quiet = run.failure is not None and run.failure.how == "raised"  # its traceback says the same
            print(*[error] * (not quiet), *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return publish(report_of(run))
    if Torchrun.is_running():
        with Torchrun(publish) as group:
            return group.finish(_run_alone(main, group.send))
    return publish(_run_alone(main, None))


def _check_call(script: str, ranks: int | None, timeout: float | None, json_path: Path | None) -> None:
    """Refuse a wrong call before the script has spent any time."""
    try:
        Path(script).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {script}: {error.strerror}") from None
    if timeout is not None and ranks is None:
        raise ValueError("--timeout applies only with --ranks")
    if ranks is not None and Torchrun.is_running():
        raise ValueError("torchrun has already started the ranks; leave --ranks out")
    if ranks is not None:
        machine.check_memory(ranks, 0)
    if json_path is None:
        return
    if json_path.exists() and json_path.samefile(script):
        raise ValueError(f"--json would overwrite the script {script}")
    if json_path.is_dir() or not os.access(json_path if json_path.exists() else json_path.parent, os.W_OK):
        raise ValueError(f"cannot write {json_path}: it must be a file, in a folder that can be written to")


def _compile(script: str) -> types.CodeType:
    # From bytes, so that Python itself deals with a BOM, a coding line and line ends.
    return compile(Path(script).read_bytes(), os.path.abspath(script), "exec", dont_inherit=True)


def _run_as_main(script: str, arguments: list[str], rank: int = 0) -> None:
    """Set the interpreter up as `python script` does. It stays so, for threads and exit handlers."""
    code = _compile(script)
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


def _run_alone(main: Callable[[], None], send: Callable[[Any], None] | None) -> Report:
    session = Session(send=send, add_note=False)
    try:
        with session:
            main()
    except SystemExit as request:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
    except BaseException as error:
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename == __file__:
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
    return session.report


def _publish(folder: Path, json_path: Path | None, report: Report) -> int:
    report = report.relative_to(folder)
    if json_path is not None:
        json_path.write_text(report.to_json(), encoding="utf-8")
    if sys.stdout is not None and not sys.stdout.closed:
        sys.stdout.flush()
    if report.findings or report.error is None:
        print(f"\n{report}", file=sys.__stderr__ if sys.stderr.closed else sys.stderr, flush=True)
    return int(bool(report.error or report.findings))
