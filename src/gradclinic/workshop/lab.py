"""`gradclinic lab`: copy the lessons to a folder of the learner's, and open JupyterLab there."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

DEFAULT_FOLDER = Path("autograd-clinic")
# {file name: SHA-256 of the version that was copied}. It tells an old lesson from an edited one.
RECORD = ".gradclinic-lessons.json"


def lessons_folder() -> Path:
    """Where the lessons are: inside an installed package, or beside `src` in a checkout."""
    package = Path(__file__).parents[1]
    return package / "lessons" if (package / "lessons").is_dir() else package.parents[1] / "notebooks"


def lab(directory: Path | None, launch: bool) -> int:
    """Run the command and return its exit status."""
    source, folder = lessons_folder(), (directory or DEFAULT_FOLDER).expanduser()
    if folder.resolve() != source.resolve():
        try:
            results = copy_lessons(source, folder)
        except OSError as error:
            print(f"gradclinic lab: cannot copy the lessons to {folder}: {error}", file=sys.stderr)
            return 2
        print(f"Lessons in {folder}:", *(f"  {name:34}{what}" for name, what in results.items()), sep="\n")
        if any(what.startswith("kept") for what in results.values()):
            print("For a fresh copy of a kept file, rename yours and run this again.")
    return _open_jupyterlab(folder, min(source.glob("*.ipynb")).name) if launch else 0


def copy_lessons(source: Path, folder: Path) -> dict[str, str]:
    """Add or update the lessons in `folder`, except edited ones. Returns what became of each file."""
    folder.mkdir(parents=True, exist_ok=True)
    record, results = _read_record(folder / RECORD), {}
    for original in sorted([*source.glob("*.ipynb"), *source.glob("*.cfg")]):
        name, content, target = original.name, original.read_bytes(), folder / original.name
        current, copied = _digest(content), record.get(name)
        present = _digest(target.read_bytes()) if target.is_file() else None
        if present == current:
            results[name] = "up to date"
        elif not os.path.lexists(target) or (present and present == copied and not target.is_symlink()):
            _write(target, content)
            results[name] = "updated" if present else "copied"
        else:
            newer = "; a newer version exists" if copied not in (None, current) else ""
            results[name] = f"kept, with your changes{newer}"
            continue
        record[name] = current
    _write(folder / RECORD, json.dumps(record, indent=1).encode())
    return results


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_record(path: Path) -> dict[str, str]:
    """Without a readable record, every file that differs counts as edited."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _write(path: Path, content: bytes) -> None:
    """All or nothing: half a lesson would be kept as an edit ever after."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open_jupyterlab(folder: Path, first_lesson: str) -> int:
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{first_lesson}")
    if os.name != "posix":
        return subprocess.call(command)
    if os.geteuid() == 0:  # usual in containers
        command.append("--allow-root")
    sys.stdout.flush()
    os.execv(sys.executable, command)  # frees this process's copy of torch, and hands over Ctrl-C
