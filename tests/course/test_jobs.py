"""A script that lesson 12 edits and runs. The lesson itself runs it under torchrun."""

import pytest

from gradclinic.course import jobs


@pytest.mark.parametrize(("piece", "count"), [("no such line", 0), ("dist.get_rank", 1), ("import", 7)])
def test_an_edit_must_name_one_place(piece, count):
    script = jobs.example()
    if count == 1:
        assert "REPLACED\n        MORE() == 0" in script.edited(piece, "REPLACED\nMORE").text
    else:
        with pytest.raises(ValueError, match=f"stands there {count} times"):
            script.edited(piece, "")


def test_each_rank_has_a_log_with_its_error_and_no_folder():
    text = "import os\nprint(os.environ['RANK'], os.environ['WORD'])\n1 / 0"
    logs = jobs.Script(text).run(WORD="hello").ranks
    assert [log.splitlines()[0] for log in logs] == ["0 hello", "1 hello"]
    assert all('File "train.py", line 3' in log and "ZeroDivisionError" in log for log in logs)


def test_the_example_is_clean():
    report = jobs.example().explain()
    assert (report.error, report.findings, report.notes, report.watched.steps) == (None, [], [], 48)
