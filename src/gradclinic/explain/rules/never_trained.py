"""A parameter that should be trained never moved.

Either an optimizer holds it and a cut keeps every gradient from it, or it gets gradients and nothing updates
it. The cause is the cut, the line that hid or replaced the parameter, or the optimizer's construction. Where
that may be meant, as for weights that were loaded or a layer that is never used, there is only a note.

```python
def example():
    body, head = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(body.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        head(body(torch.ones(2))).backward()
        optimizer.step()
```

Fix: register every layer with its model, build the optimizer last, and keep the path to the loss attached.
"""

from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from torch import Tensor, nn

from gradclinic.explain import source
from gradclinic.explain.findings import Finding
from gradclinic.explain.record import sites
from gradclinic.explain.record.cuts import Cut, Reason
from gradclinic.explain.record.events import Backward, Call, Listener, Step
from gradclinic.explain.record.homes import Home, Homes
from gradclinic.explain.record.lives import Life
from gradclinic.explain.record.recorder import Recorder
from gradclinic.explain.record.sites import Site
from gradclinic.explain.record.steps import Trainer, parameters_of
from gradclinic.explain.rules import _cuts
from gradclinic.explain.rules._blockers import Blockers
from gradclinic.explain.rules._rule import Rule
from gradclinic.explain.wording import Spans, quoted, span

_ENOUGH = 3  # steps, or gradients, before anything is said


class Fix(StrEnum):
    CONTAINER = "Hold them in an `nn.{}`, so that `parameters()` finds them."
    MAKE_PARAMETER = "Wrap `{}` in `nn.Parameter`, as the last thing before it is assigned."
    BUILD_ONCE = "Build the layer once, in `__init__`, before the optimizer."
    OPTIMIZER_LAST = "Build the optimizer after this line, from the model that is trained."
    GIVE_THEM = (
        "Give them to the optimizer. If they should stay as they are, call `requires_grad_(False)` on them."
    )
    UNFREEZE_HELD = (
        "What it holds now is frozen: leave `requires_grad` on for that, if it should be trained too."
    )
    CLEAR_EARLIER = "Move this `zero_grad()` above the backward."
    CALL_STEP = "Call this optimizer's `step()` after each backward."


@dataclass(eq=False)
class Suspect:
    life: Life
    name: str
    home: Home | None
    holder: Trainer | None  # None if no optimizer holds it
    is_parameter: bool


class Verdict(NamedTuple):
    """What is wrong with a parameter. With no fix, it is only a question."""

    reason: str
    fix: str = ""
    spans: Spans = ()


class NeverTrained(Rule):
    kind = "never_trained"
    lesson = "11_fixed_or_silenced"
    gives_way = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._blockers = Blockers(recorder.cuts)
        self._suspects: dict[Life, Suspect | None] = {}  # None for a leaf that is no concern of ours
        self._trained_models: set[int] = set()
        self._backward_calls = 0
        self._watch_until = 0
        self._cleared: Site | None = None  # since the latest backward
        self._cleared_before_step: dict[Trainer, Site | None] = {}
        self._watch(set())

    def _watch(self, suspects: set[int]) -> None:
        self._blockers.watch(suspects)
        self.recorder.set_idle(self, not suspects, Listener.after_call)

    def after_cut(self, cut: Cut, call: Call) -> None:
        if self._blockers.suspects:
            self._blockers.after_cut(cut, call)

    def after_call(self, call: Call) -> None:
        self._blockers.after_call(call)

    def after_zero_grad(self, parameters: list[Tensor], site: Site | None) -> None:
        self._cleared = site

    def after_step(self, step: Step) -> None:
        trainer = self.recorder.steps.optimizers.get(step.optimizer)
        if trainer and _is_due(trainer.steps):
            self._cleared_before_step[trainer] = None if trainer.has_had_gradients else self._cleared
            idle = [
                each for each in parameters_of(step.optimizer) if each.requires_grad and each.grad is None
            ]
            lives = self._look_at(idle)
            self._watch(self._blockers.suspects | {life.key for life in lives})
            self._watch_until = self._backward_calls + _ENOUGH

    def before_backward(self, backward: Backward) -> None:
        if self._blockers.suspects:
            self._blockers.before_backward(backward)
        if backward.run.nested or not backward.run.accumulates:
            return
        self._backward_calls, self._cleared = self._backward_calls + 1, None
        if self._backward_calls == self._watch_until:
            self._watch(set())
        if self._backward_calls > 1 and _is_due(self._backward_calls) and self.recorder.steps.optimizers:
            lives = [(leaf, self.recorder.lives.find(leaf)) for leaf, _ in backward.leaves]
            # An input that requires grad is new in each step.
            self._look_at(
                [
                    leaf
                    for leaf, life in lives
                    if isinstance(leaf, nn.Parameter) or (life and life.arrivals > 1)
                ]
            )

    def _look_at(self, tensors: list[Tensor]) -> list[Life]:
        """Describe those that have yet to be updated, while they can still be found."""
        pairs = [(tensor, self.recorder.lives.of(tensor)) for tensor in tensors]
        unmoved = [(tensor, life) for tensor, life in pairs if life and not life.was_updated]
        trainers = {id(each): (each, trainer) for each, trainer in self.recorder.steps.optimizers.items()}
        holders = {
            key: trainers[holder][1]
            for key, holder in self.recorder.steps.holders().items()
            if holder in trainers
        }
        # One that waits for its optimizer's first step, as in a loop that accumulates, is in no doubt yet.
        new = [
            (tensor, life)
            for tensor, life in unmoved
            if life not in self._suspects
            and not (life.key in holders and life.arrivals and life.fresh_starts < _ENOUGH)
        ]
        if new:
            homes = Homes()
            self._trained_models |= {home.model for home in map(homes.of, holders) if home}
            for (tensor, life), (name, _) in zip(
                new, homes.names([tensor for tensor, _ in new]), strict=True
            ):
                home, is_parameter = homes.of(life.key), isinstance(tensor, nn.Parameter)
                is_anothers = (
                    life.key in homes.held and life.key not in holders
                )  # built before recording began
                is_ours = (is_parameter or home or life.key in holders) and not is_anothers
                self._suspects[life] = (
                    Suspect(life, name, home, holders.get(life.key), is_parameter) if is_ours else None
                )
        return [life for _, life in unmoved]

    def conclude(self) -> list[Finding]:
        suspects = [each for each in self._suspects.values() if each and not each.life.was_updated]
        suspects.sort(key=lambda each: each.life.made_at)
        verdicts: dict[Verdict, list[Suspect]] = defaultdict(list)
        fed = [(each, self._without_update(each)) for each in suspects if each.life.arrivals]
        # An optimizer whose parameters are idle because others are used in their place is the same fault.
        is_replaced = any(verdict and verdict.fix for _, verdict in fed)
        starved = [
            (each, self._without_gradient(each, is_replaced)) for each in suspects if not each.life.arrivals
        ]
        for suspect, verdict in fed + starved:
            if verdict:
                verdicts[verdict].append(suspect)

        findings = []
        for (reason, fix, spans), group in _merged(verdicts).items():
            names = quoted(dict.fromkeys(each.name for each in group))
            if fix:
                parameters = dict.fromkeys(each.home.name if each.home else each.name for each in group)
                findings.append(self.finding(f"{names} never moved: {reason}", fix, spans, tuple(parameters)))
            else:
                self.ask(f"{names} never moved: {reason}. Was that meant?")
        return findings

    def _without_gradient(self, suspect: Suspect, is_replaced: bool) -> Verdict | None:
        holder, cut = suspect.holder, self._blockers.of(suspect.life.key)
        if holder is None or holder.steps < _ENOUGH:
            return None
        if cut is None:
            is_worth_asking = self.recorder.whole_run and not is_replaced
            return Verdict("the optimizer never got a gradient to apply") if is_worth_asking else None
        reason = "the optimizer gets no gradient to apply, because the graph is cut before the loss"
        is_a_way_to_freeze = cut.reason in (Reason.DETACHED, Reason.SWITCHED_OFF)
        if is_a_way_to_freeze and (_may_be_finished(suspect) or holder.built_at < self.began):
            return Verdict(reason)
        spans = _cuts.cause(cut) + _cuts.effect(cut)
        return Verdict(
            reason, _cuts.fix(cut), spans + span("related", holder.built, "this optimizer holds them")
        )

    def _without_step(self, life: Life, holder: Trainer) -> Verdict | None:
        cleared = self._cleared_before_step.get(holder)
        if cleared and not holder.has_had_gradients:
            reason = "the gradients are cleared before the step can use them"
            return Verdict(reason, Fix.CLEAR_EARLIER, span("cause", cleared, "cleared here"))
        if holder.steps or holder.built_at < self.began or self.recorder.lives.has_scaler or life.was_read:
            return None
        return Verdict(
            "the optimizer never stepped", Fix.CALL_STEP, span("cause", holder.built, "built here")
        )

    def _without_update(self, suspect: Suspect) -> Verdict | None:
        life, home = suspect.life, suspect.home
        if suspect.holder:
            return self._without_step(life, suspect.holder)
        trainers = [each for each in self.recorder.steps.trainers if each.steps]
        if not trainers or sum(each.steps for each in trainers) < _ENOUGH:
            return None
        trainer = min(trainers, key=lambda each: each.has_had_gradients)
        reason = "gradients arrive, but no optimizer applies them"
        built = span("cause", trainer.built, "this optimizer does not hold them")

        if (
            home
            and home.hidden_in
            and home.model in self._trained_models
            and home.is_training
            and not life.loaded
        ):
            hidden = (
                span(
                    "cause",
                    _line_that_hides(life, home),
                    f"`parameters()` does not look into `{home.hidden_in}`",
                )
                or built
            )
            return (
                None
                if life.was_read and not suspect.is_parameter
                else Verdict(reason, _unhide(suspect, home), hidden)
            )
        if life.arrivals < _ENOUGH:
            twins = [
                each for each in self._suspects if each.made == life.made and each.made_at != life.made_at
            ]
            is_remade = (
                life.made
                and life.made.in_forward
                and any(each.key == life.key or each.storage() is None for each in twins)
            )
            if is_remade and not (life.was_read or life.made_by_library):
                return Verdict(
                    "each forward makes the layer anew",
                    Fix.BUILD_ONCE,
                    span("cause", life.made, "made here"),
                )
            return None
        is_in_trained_model = home is not None and home.model in self._trained_models
        if life.made_at > trainer.built_at >= 0 and (is_in_trained_model or not trainer.has_had_gradients):
            made = span("cause", life.made, "made here, after the optimizer")
            return Verdict(reason, Fix.OPTIMIZER_LAST, built + made)
        if not trainer.has_had_gradients:
            return Verdict(
                reason,
                f"{Fix.GIVE_THEM} {Fix.UNFREEZE_HELD}" if trainer.holds_frozen else Fix.GIVE_THEM,
                built,
            )
        if life.thawed:
            return Verdict(reason, Fix.GIVE_THEM, built + span("cause", life.thawed, "unfrozen here"))
        # A model may serve only to pass gradients on, as to an image that is being optimized.
        if _may_be_finished(suspect) or life.was_read or not self._trained_models:
            return Verdict(reason) if suspect.is_parameter else None
        return Verdict(reason, Fix.GIVE_THEM, built)


def _is_due(count: int) -> bool:
    return count <= _ENOUGH or count & (count - 1) == 0


def _may_be_finished(suspect: Suspect) -> bool:
    """Whether its values may be those of a trained model, as opposed to random ones."""
    life = suspect.life
    return (
        life.loaded
        or life.made_by_library
        or life.made_at < 0
        or bool(suspect.home and not suspect.home.is_training)
    )


def _line_that_hides(life: Life, home: Home) -> Site | None:
    made = life.made
    lines = source.lines_that_set(f".{home.hidden_in}", [made.file] if made else sites.files_seen)
    if made is None:
        return lines[0] if len(lines) == 1 else None
    return min(lines, key=lambda line: abs(line.line - made.line), default=made)


def _unhide(suspect: Suspect, home: Home) -> str:
    if home.hidden_as in (Tensor, nn.Parameter):
        return Fix.MAKE_PARAMETER.format(home.hidden_in)
    holds = "Parameter" if suspect.name.endswith("]") else "Module"
    return Fix.CONTAINER.format(holds + ("Dict" if home.hidden_as is dict else "List"))


def _merged(verdicts: dict[Verdict, list[Suspect]]) -> dict[Verdict, list[Suspect]]:
    """The layers of one model are made on many lines, and are one fault if the reason and the fix are one."""
    first: dict[object, Verdict] = {}
    merged: dict[Verdict, list[Suspect]] = defaultdict(list)
    for verdict, suspects in verdicts.items():
        merged[first.setdefault((verdict.reason, verdict.fix), verdict)] += suspects
    return merged
