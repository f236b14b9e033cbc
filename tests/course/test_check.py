"""The checks' own edges. tests/lessons runs them on the course's exercises."""

import pytest
import torch
from torch import nn

from gradclinic.course import check


def setup():
    torch.manual_seed(0)
    return nn.ModuleDict({"used": nn.Linear(2, 1), "idle": nn.Linear(2, 1)}), torch.ones(1, 2)


def goal(model, batches):
    yield {model.used: model.used(batches).sum()}


def step(lr=0.1, parts=("used",)):
    def train(model, batches):
        sum(model[part](batches).sum() for part in parts).backward()
        torch.optim.SGD(model.parameters(), lr=lr).step()

    return train


def test_a_repair_shows_expected_beside_actual():
    assert check.repair(step(), setup, goal)
    assert check.repair(step(lr=0.2), setup, goal).table[1:] == (
        ("used.weight", "0.141", "0.283", "right direction, 2 times as far"),
        ("used.bias", "0.100", "0.200", "ends 100% off target"),
    )
    too_much = check.repair(step(parts=("used", "idle")), setup, goal)
    assert too_much.table[-1] == ("idle.bias", "0.000", "0.100", "should not be trained")


def test_a_learners_own_mistake_is_shown_and_not_raised():
    assert "ZeroDivisionError: division by zero" in repr(
        check.repair(lambda model, batches: 1 / 0, setup, goal)
    )


def test_a_broken_or_empty_goal_passes_nobody():
    for broken in (lambda model, batches: 1 / 0, lambda model, batches: []):
        assert "Undo your edits" in check.repair(lambda model, batches: None, setup, broken).reason


def test_an_unanswered_question_gives_nothing_away():
    runs = []
    assert not check.prediction(None, lambda: runs.append("ran"))
    assert not check.line(None, lambda: runs.append("ran"))
    assert runs == []


def test_a_prediction_of_ranks_that_differ_is_a_list():
    assert check.prediction((0, 1), lambda rank: rank, ranks=2)
    assert check.prediction([7, 7], lambda rank: 7, ranks=2)
    assert not check.prediction(0, lambda rank: rank, ranks=2)


@pytest.mark.parametrize("answer", [3, "", "AB", "line A"])
def test_a_line_is_named_by_one_letter(answer):
    assert "one letter" in check.line(answer, lambda: None).reason


def test_a_program_with_no_fault_has_no_right_line():
    assert "no lettered line" in check.line("A", lambda: None).reason


def test_a_check_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    check.repair(step(), setup, goal)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_toy_needs_programs_to_be_compared_on():
    with pytest.raises(ValueError, match="nothing to compare"):
        check.against_torch(int, int, [])
