"""One answer to which files are the user's."""

import json

import pytest
import torch

from gradclinic import _frames


@pytest.mark.parametrize("file", ["train.py", "/home/a/model.py", "<%%ddp cell>", "/tmp/ipykernel_1/2.py"])
def test_scripts_and_cells_are_the_users(file):
    assert _frames.is_users(file)


@pytest.mark.parametrize(
    "file",
    [json.__file__, torch.__file__, _frames.__file__, "<string>", "<frozen os>", "/a/site-packages/b.py"],
    ids=["stdlib", "torch", "gradclinic", "exec", "frozen", "package"],
)
def test_python_packages_and_generated_code_are_not(file):
    assert not _frames.is_users(file)


def test_an_installed_file_can_be_claimed_but_none_of_ours():
    installed = "/somewhere/site-packages/claimed_by_a_test.py"
    assert not _frames.is_users(installed)
    _frames.claim(installed)
    _frames.claim(_frames.__file__)
    assert _frames.is_users(installed) and not _frames.is_users(_frames.__file__)
