# Tells a learner who skipped a lesson's first cell, and so has not loaded gradclinic, which cell to run.
#
# `gradclinic lab` names this file in PYTHONSTARTUP, and on Binder it is one of IPython's startup files.
# It runs in the user's own namespace, so it has no docstring and no import at the top: both would stay there.


def _watch_for_skipped_cells() -> None:
    import importlib.util
    import sys

    if "IPython" not in sys.modules:  # plain `python` in a terminal
        return

    from IPython import get_ipython
    from IPython.core.error import UsageError
    from IPython.core.interactiveshell import ExecutionResult

    def after_cell(result: ExecutionResult | None) -> None:
        # Importing gradclinic takes seconds, so wait for an error that a skipped cell can cause.
        if result is not None and isinstance(result.error_in_exec, (NameError, UsageError)):
            from gradclinic.course.skipped import tell

            tell(result)

    shell = get_ipython()
    # A kernel may belong to another environment, without the kit.
    if shell is not None and importlib.util.find_spec("gradclinic"):
        shell.events.register("post_run_cell", after_cell)


_watch_for_skipped_cells()
del _watch_for_skipped_cells
