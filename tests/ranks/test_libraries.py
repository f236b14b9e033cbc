"""The server imports the libraries that ranks use, unless a rank could tell the difference."""

import importlib
import itertools
import os
import signal
import sys
import time

import cloudpickle
import pytest

from gradclinic import run_ranks
from gradclinic.ranks import launch, libraries, link

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # a rank cannot import this file

NUMBERS = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def own_server():
    yield
    link.shut_down()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a package that is large enough to be imported early, and return its name."""

    def install(source="", folder="site-packages"):
        name = f"library{next(NUMBERS)}"
        (tmp_path / folder / name).mkdir(parents=True)
        parts = [f"part{number}" for number in range(libraries.WORTH_IT)]
        for part in parts:
            (tmp_path / folder / name / f"{part}.py").touch()
        start = f"import os\nfrom . import {', '.join(parts)}\nimporter = os.getpid()\nvalue = None\n"
        (tmp_path / folder / name / "__init__.py").write_text(start + source)
        monkeypatch.syspath_prepend(tmp_path / folder)
        return name

    return install


def use(name, first=lambda: None):
    """Whether the server had imported the library, and the library's `value` on each rank."""

    def body(rank):
        first()
        library = importlib.import_module(name)
        found, library.value = library.value, "changed by a rank"
        return library.importer != os.getpid(), found

    early, values = zip(*run_ranks(body, backend="gloo"), strict=True)
    return all(early), list(values)


def test_later_ranks_get_a_library_as_its_import_left_it(install):
    for name in (install("value = 1"), install("value = 1")):
        assert [use(name) for _ in range(3)] == [(False, [1, 1]), (True, [1, 1]), (True, [1, 1])]


def test_a_launch_that_fails_teaches_the_server_too(install):
    name = install()
    assert launch(lambda rank: (importlib.import_module(name), 1 / 0), backend="gloo").failure
    assert use(name)[0]


def test_the_users_own_package_is_read_afresh(install, tmp_path):
    name = install("value = 1", folder="project")
    assert use(name) == use(name) == (False, [1, 1])


def test_a_library_that_imports_the_users_code_is_read_afresh(install, tmp_path):
    name = install(f"from {install('value = 1', folder='project')} import value")
    assert use(name) == use(name) == use(name) == (False, [1, 1])


UNFIT = {
    "reads the rank": ("value = int(os.environ.get('RANK', 9))", [0, 1]),
    "needs the group": ("import torch\nvalue = torch.distributed.get_rank()", [0, 1]),
    "starts a thread": (
        "import threading, time\nthreading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
        [None, None],
    ),
    "keeps a file open": ("file = open(__file__)", [None, None]),
    "crashes outside a rank": ("'RANK' in os.environ or os._exit(9)", [None, None]),
}


@pytest.mark.parametrize(("source", "values"), UNFIT.values(), ids=UNFIT)
def test_a_library_that_is_unfit_is_tried_once_and_left_to_the_ranks(install, tmp_path, source, values):
    log = tmp_path / "imports"
    name = install(f"with open({str(log)!r}, 'a') as log: log.write('.')\n{source}")
    assert [use(name) for _ in range(3)] == [(False, values)] * 3
    assert len(log.read_text()) == 3 * 2 + 1


def test_a_variable_that_changes_in_the_notebook_is_read_again(install, monkeypatch):
    name = install("value = os.environ.get('MY_SETTING')")
    use(name)
    monkeypatch.setenv("UNRELATED_SETTING", "1")
    assert use(name) == (True, [None, None])
    monkeypatch.setenv("MY_SETTING", "new")
    assert [use(name), use(name)] == [(False, ["new", "new"]), (True, ["new", "new"])]


@pytest.mark.parametrize("imported_before", [False, True])
def test_a_variable_that_the_code_sets_before_its_import_is_read(install, imported_before):
    name = install("value = os.environ.get('SET_IN_A_RANK')")
    if imported_before:
        use(name)
    for _ in range(2):
        assert use(name, first=lambda: os.environ.update(SET_IN_A_RANK="set"))[1] == ["set", "set"]


def test_a_variable_that_an_import_sets_is_there_in_the_ranks(install):
    name = install("os.environ['SET_BY_IMPORT'] = 'yes'\nsetting = lambda: os.environ['SET_BY_IMPORT']")
    use(name)
    assert run_ranks(lambda rank: name in sys.modules and sys.modules[name].setting(), 1) == ["yes"]


def test_a_server_that_is_killed_is_replaced_and_a_launch_under_way_says_so(install):
    name = install()
    use(name)

    def kill_server(rank):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RuntimeError, match="the process that starts the ranks died"):
        run_ranks(kill_server, 1)
    assert [use(name)[0], use(name)[0]] == [False, True]
