"""Every starter fails, every printed solution passes, and near misses are refused with a reason."""

import ast
import linecache
import re
from dataclasses import dataclass
from pathlib import Path

import nbformat
import pytest


@dataclass
class Exercise:
    given: list[str]  # the lesson's first cell, and the cells between the heading and the starter
    starter: str
    solution: str


def read_exercises():
    for path in sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb")):
        cells = nbformat.read(path, as_version=4).cells
        imports = next(cell.source for cell in cells if cell.cell_type == "code")
        number, given = None, []
        for index, cell in enumerate(cells):
            if heading := re.search(r"### Exercise (\d\.\d)", cell.source):
                number, given = heading[1], [re.sub(r"(?m)^%.*", "", imports)]
            elif "exercise" in cell.metadata.get("tags", []):
                solution = re.search(r"```python\n(.*?)```", cells[index + 1].source, re.S)[1]
                yield number, Exercise(list(given), cell.source, solution)
            elif cell.cell_type == "code":
                given.append(cell.source)


EXERCISES = dict(read_exercises())


def verdict(number, *attempt):
    """Run the exercise as a learner would, with `attempt` typed in above its last line, the check."""
    exercise, namespace = EXERCISES[number], {"__name__": "__main__"}
    *definitions, call = ast.parse(exercise.starter).body
    starter = "\n".join(exercise.starter.splitlines()[: definitions[-1].end_lineno])
    for index, source in enumerate([*exercise.given, starter, *attempt]):
        name = f"<exercise {number}, cell {index}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        exec(compile(source, name, "exec"), namespace)
    return eval(ast.unparse(call), namespace)


def edited(source, *edits):
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return source


def starter_with(number, *edits):
    return number, edited(EXERCISES[number].starter.rpartition("\ncheck.")[0], *edits)


def solution_with(number, *edits):
    return number, edited(EXERCISES[number].solution, *edits)


@pytest.mark.parametrize("number", EXERCISES)
def test_the_starter_fails(number):
    result = verdict(number)
    assert not result
    assert "Undo your edits" not in result.reason


@pytest.mark.parametrize("number", EXERCISES)
def test_the_printed_solution_passes(number):
    assert verdict(number, EXERCISES[number].solution)


@pytest.mark.parametrize(
    "number", [n for n, exercise in EXERCISES.items() if "check.line" in exercise.starter]
)
def test_no_other_letter_is_accepted(number):
    answers = {
        f'answer = "{letter}"' for letter in re.findall(r"# ([A-Z])$", EXERCISES[number].starter, re.M)
    }
    assert [answer for answer in answers if verdict(number, answer)] == [EXERCISES[number].solution.strip()]


RETAIN = (".backward()", ".backward(retain_graph=True)")
FIND_UNUSED = ("DDP(model)", "DDP(model, find_unused_parameters=True)")
SWAP = (
    "flipped_loss.backward()\n        main_loss.backward()",
    "main_loss.backward(); flipped_loss.backward()",
)
BY_DATA = "for p in model.critic.parameters(): p.data -= 0.1 * p.grad"

NEAR_MISSES = [
    (("1.1", "answer = 6"), ["you predicted", "the run gave"]),
    (("2.1", 'answer = "graph freed"'), ["graph freed", "4"]),
    (("2.2", 'answer = "D"'), ["came to light"]),
    (starter_with("1.3", ".sum()", ".sum().requires_grad_()"), ["was not trained"]),
    (solution_with("1.4", "self.value.version != self.version", "False"), ["modified in place 3 <- differs"]),
    (starter_with("2.3", *RETAIN), ["critic.0.weight", "off target", "retain_graph=True"]),
    (
        starter_with("2.3", "actor_loss.backward()", "actor_loss.detach().requires_grad_().backward()"),
        ["actor.weight", "was not trained", "detach()"],
    ),
    (starter_with("2.4", "decoder(features)", "decoder(features.detach())"), ["trunk.weight", "detach()"]),
    (starter_with("2.4", "decoder(features)", "decoder(features.data)"), ["trunk.weight", ".data"]),
    (starter_with("3.4", *RETAIN), ["modified in place", "retain_graph=True"]),
    (starter_with("3.4", "critic_opt.step()", BY_DATA), ["actor.weight", "off target", ".data"]),
    (starter_with("4.3", *FIND_UNUSED), ["encoder.weight", "was not trained", "find_unused_parameters=True"]),
    (solution_with("4.3", "ddp(x", "ddp.module(x"), ["the ranks disagree", "outside its wrapper"]),
    (solution_with("4.4", "if parameter in self.ready", "if False"), ["ready twice runs <- differs"]),
    (starter_with("5.3", *SWAP), ["head.weight", "the ranks disagree"]),
    (starter_with("5.3", *SWAP, "DDP(model)", "DDP(model, static_graph=True)"), ["static_graph=True"]),
    (starter_with("5.3", *FIND_UNUSED), ["ready twice", "find_unused_parameters=True"]),
    (solution_with("5.3", "features.detach()", "features"), ["body.weight", "off target"]),
    (
        starter_with("5.4", "ddp(queries", "model(queries", "ddp(passages", "model(passages"),
        ["outside its wrapper"],
    ),
    (solution_with("6.4", "(ddp(parts[-1])", "with ddp.no_sync(): (ddp(parts[-1])"), ["the ranks disagree"]),
    (
        starter_with("7.3", "step(x)", "step.module(x.to(model.encoder.weight.device))"),
        ["around it", "outside its wrapper"],
    ),
    (starter_with("7.3", "replicas=2", "replicas=1"), ["around it"]),
    (solution_with("8.3", "x.nan_to_num()", "x"), ["NaN"]),
    (solution_with("8.3", "(weight * ", "(1.0 * "), ["off target"]),
    (solution_with("9.1", "state.detach()", "None"), ["gru.weight_hh_l0", "off target"]),
    (starter_with("9.3", "sum(), positions)", "sum(), positions, retain_graph=True)"), ["retain_graph=True"]),
    (
        solution_with("9.7", "(ddp, states)", "(ddp.module, states)"),
        ["the ranks disagree", "outside its wrapper"],
    ),
    (starter_with("9.7", "policy = ddp.module", "policy = ddp"), ["modified in place"]),
]


@pytest.mark.parametrize(("attempt", "reasons"), NEAR_MISSES, ids=[attempt[0] for attempt, _ in NEAR_MISSES])
def test_a_near_miss_is_refused_and_told_why(attempt, reasons):
    result = verdict(*attempt)
    said = " ".join(repr(result).split())
    assert not result
    assert [reason for reason in reasons if reason not in said] == [], said


BY_HAND = "for p in model.parameters(): p.grad /= 2; dist.all_reduce(p.grad)\n        optimizer.step()"
OTHER_RIGHT_ANSWERS = [
    ("1.1", "answer = torch.tensor(3.0)"),
    ("3.1", 'answer = " Modified in place"'),
    solution_with("1.3", "torch.stack(terms).sum()", "sum(terms)"),
    solution_with("2.3", "advantage.detach()", "(reward - model.critic(state).detach())"),
    starter_with("2.4", "y).backward()", "y).backward(retain_graph=True)"),
    solution_with("3.4", "critic_opt.step()", BY_DATA),
    solution_with("4.3", "DDP(model)", "model", "optimizer.step()", BY_HAND),
    starter_with("9.4", "DDP(Refiner(model))", "DDP(Refiner(model), static_graph=True)"),
]


@pytest.mark.parametrize("attempt", OTHER_RIGHT_ANSWERS, ids=lambda attempt: attempt[0])
def test_any_right_answer_is_accepted(attempt):
    assert verdict(*attempt)
