import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from gradclinic.cli import main
from gradclinic.workshop import lab

ROOT = Path(__file__).parents[2]


@pytest.fixture
def release(tmp_path):
    folder = tmp_path / "release"
    folder.mkdir()
    (folder / "a.ipynb").write_text("a, first release")
    (folder / "b.ipynb").write_text("b, first release")
    return folder


@pytest.fixture
def mine(tmp_path, release):
    folder = tmp_path / "mes leçons" / "deep"
    assert lab.copy_lessons(release, folder) == {"a.ipynb": "copied", "b.ipynb": "copied"}
    return folder


def test_an_upgrade_updates_untouched_lessons_and_keeps_edited_ones(release, mine):
    (mine / "a.ipynb").write_text("my answers")
    assert lab.copy_lessons(release, mine) == {"a.ipynb": "kept, with your changes", "b.ipynb": "up to date"}
    for name in "abc":
        (release / f"{name}.ipynb").write_text(f"{name}, second release")
    assert lab.copy_lessons(release, mine) == {
        "a.ipynb": "kept, with your changes; a newer version exists",
        "b.ipynb": "updated",
        "c.ipynb": "copied",
    }
    lab.copy_lessons(release, mine)
    assert (mine / "a.ipynb").read_text() == "my answers"
    assert (mine / "b.ipynb").read_text() == "b, second release"


@pytest.mark.parametrize("record", [None, b"", b"[1]", b"\xff{"])
def test_without_a_usable_record_nothing_that_differs_is_overwritten(release, mine, record):
    (mine / lab.RECORD).unlink() if record is None else (mine / lab.RECORD).write_bytes(record)
    (release / "a.ipynb").write_text("a, second release")
    assert lab.copy_lessons(release, mine)["a.ipynb"] == "kept, with your changes"
    assert (mine / "a.ipynb").read_text() == "a, first release"


def test_a_renamed_lesson_comes_back_fresh(release, mine):
    (mine / "a.ipynb").rename(mine / "old.ipynb")
    assert lab.copy_lessons(release, mine)["a.ipynb"] == "copied"
    assert (mine / "old.ipynb").exists()


def test_a_link_or_folder_in_a_lessons_place_is_left_alone(release, tmp_path):
    (tmp_path / "a.ipynb").symlink_to(tmp_path / "unmounted")
    (tmp_path / "b.ipynb").mkdir()
    assert set(lab.copy_lessons(release, tmp_path).values()) == {"kept, with your changes"}
    assert (tmp_path / "a.ipynb").is_symlink()


def test_the_command_says_what_it_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["lab", "--no-launch"]) == 0
    Path("autograd-clinic/02_graph_freed.ipynb").write_text("mine")
    capsys.readouterr()
    assert main(["lab", "--no-launch"]) == 0
    kept = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "kept, with" in line]
    assert kept == ["02_graph_freed.ipynb"]


def test_a_file_as_the_folder_is_refused(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["lab", str(tmp_path / "notes"), "--no-launch"]) == 2
    assert "cannot copy the lessons" in capsys.readouterr().err
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_built_wheel_carries_the_lessons(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    (tmp_path / "installed/gradclinic/lessons/marker.ipynb").write_text("only in the wheel")
    command = [sys.executable, "-m", "gradclinic", "lab", "copy", "--no-launch"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "installed"}, check=True)
    expected = {p.name: p.read_bytes() for p in (ROOT / "notebooks").glob("[!.]*.*")}
    copied = {p.name: p.read_bytes() for p in (tmp_path / "copy").glob("[!.]*.*")}
    assert copied == expected | {"marker.ipynb": b"only in the wheel"}
