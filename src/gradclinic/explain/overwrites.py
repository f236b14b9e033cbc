"""inplace_modified and leaf_inplace: which write made torch refuse to go on."""

import re
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from gradclinic import _torch
from gradclinic._torch import creation_order
from gradclinic.explain.collectives import BUFFER_BROADCAST
from gradclinic.explain.names import Names
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import (
    Backward,
    Call,
    Op,
    Write,
    origin_of,
    site_of_node,
    storage_of,
    watchers,
)
from gradclinic.explain.report import Finding, Span, cause_spans, span
from gradclinic.graph.nodes import saved_tensors, walk

_STALE = re.compile(r"inplace operation: \[\S+ \[([\d, ]*)\]\].* version (\d+); expected version (\d+)")


class Overwrites(Family):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._aliases = WeakIdKeyDictionary()  # what `.data` returned: each has a version counter of its own

    def after_call(self, call: Call) -> None:
        if call.name == ".data":
            self._aliases[call.outputs[0]] = True

    def wrote(self, tensor: Any, write: Write) -> None:
        for saved in watchers(storage_of(tensor)):
            # A write through `.data` counts only for want of another: the alias itself may have been saved.
            if write.before <= saved.version < write.after and (not saved.bump or saved.bump.through_data):
                saved.bump = write._replace(through_data=_torch.view_base(tensor) in self._aliases)

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        message = str(error)
        if isinstance(during, Call) and "leaf Variable that requires grad is being used" in message:
            return _leaf(during)
        if isinstance(during, Call) and re.search("view .*modified inplace", message):
            return self._view(during, message)
        if isinstance(during, Backward) and (stale := _STALE.search(message)):
            shape = tuple(map(int, re.findall(r"\d+", stale[1])))
            return self._stale(during, shape, int(stale[3]), int(stale[2]))
        return None

    def _stale(self, backward: Backward, shape: tuple[int, ...], expected: int, now: int) -> Finding:
        node, slot, storage, write = self._find(backward, shape, expected, now)
        if node:
            origin_of(node).raised = True
        names, failure = Names(), backward.run.op.site
        name, parameters = names.memory(storage)
        subject = f"`{name}`" if name else f"a tensor of shape {list(shape)}"
        spans: tuple[Span, ...] = ()
        if saver := origin_of(node).op if node else None:
            subject += "" if name else f" that {saver.by} saved"
            spans = span("origin", saver.site, f"saved here by {saver.by}, at version {expected}")
        if write is None:
            message = f"{subject} was overwritten before recording began, or out of its sight"
            fix = "Record from the forward pass on, so that the write is seen too."
        else:
            layer = names.module(write.op.layer() if write.op.layer else None)
            writer = f"{write.op.by} (`{layer}`)" if layer else write.op.by
            label = f"overwritten here by {writer}, now version {write.after}"
            spans += cause_spans(write.op.site, label, saver and saver.site, failure)
            message = f"{subject} was overwritten before backward used it"
            fix = fix_for_write(write.op, node, slot, backward, name if parameters else None)
        spans += span("failure", failure, "needed here")
        return Finding("inplace_modified", message, fix, spans, parameters)

    def _find(self, backward: Backward, shape: Any, expected: int, now: int) -> tuple[Any, Any, Any, Any]:
        """The node that raised, the slot and storage that it complained of, and the write to blame."""
        for node in sorted(backward.nodes, key=creation_order, reverse=True):
            stale = [s for s in saved_tensors(node) if s.state == "stale"]
            stale = [s for s in stale if (s.shape, s.saved_version) == (shape, expected)]
            # An opaque node's records have no slot's name: they are guesses, which torch's message confirms.
            slots = {None, *(s.name.partition("[")[0] for s in stale)}
            fits = [s for s in origin_of(node).saved if (s.view[2], s.version) == (shape, expected)]
            bumps = [(s, s.bump) for s in fits if s.bump and s.name in slots]
            if bumps:
                saved, write = min(bumps, key=lambda pair: pair[1].through_data)
                return node, saved.name, saved(), write
            if stale:  # it was not being watched, but the latest write to its memory may have been seen
                for storage, write in self.recorder.last_writes.items():
                    if storage.data_ptr() == stale[0].storage and write.before < write.after == now:
                        return node, stale[0].name, storage, write
                return node, stale[0].name, None, None
        return None, None, None, None

    def _view(self, call: Call, message: str) -> Finding:
        """torch forbids writes to some views: those from split, unbind, a custom Function or no_grad."""
        fix = "Clone the view before writing to it, or compute a new tensor: `a = a + b` for `a += b`."
        if "is being modified inplace" in message:
            spans = span("cause", call.op.site, f"written in place here by {call.op.by}")
            target = (call.targets or call.inputs)[0]
            if "no_grad" not in message and target.grad_fn is not None:
                spans = span("origin", site_of_node(target.grad_fn), "the view was made here") + spans
        else:
            views = [storage_of(t) for t in call.inputs if _torch.view_base(t) is not t]
            writes = [w for s in views if s is not None and (w := self.recorder.last_writes.get(s))]
            spans = span("cause", writes[0].op.site, "its base was written here") if len(writes) == 1 else ()
            fix = "Clone the view when you take it, or take it again after the write."
        spans += span("failure", call.op.site, "refused here")
        return Finding("inplace_modified", "autograd cannot follow a write to this kind of view", fix, spans)


def fix_for_write(
    write: Op, node: Any, slot: str | None, backward: Backward | None, weight: str | None
) -> str:
    """The repair for a write between a forward and its backward. `weight` is the parameter's name, if any."""
    if write.name == "embedding":
        return "An Embedding with `max_norm` rewrites its weight on lookup. Use `weight.clone()` elsewhere."
    if write.name == BUFFER_BROADCAST:
        return "Run both inputs through one DDP forward, or call backward after each forward."
    if backward and node and (weight or write.name.endswith(".step")):
        if any(site_of_node(n) == site_of_node(node) and _newer(n, write) for n in backward.nodes):
            return (
                "The graph reaches back to before the last update. Detach what you carry from one "
                "iteration to the next, and drop `retain_graph=True`."
            )
        fix = (
            "Finish every backward that needs these weights before the update, or compute this loss after it."
        )
        owner = (weight or "").partition(".")[0]
        if weight and _is_side_branch(node, backward, owner):
            fix += f" If this loss should not train `{owner}`, detach its output instead."
        return fix
    if getattr(write.layer and write.layer(), "inplace", False):
        return f"Build this {write.by} with `inplace=False`."
    if sign := {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/"}.get(write.name):
        return f"Compute a new tensor, as in `a = a {sign} b`, instead of writing in place."
    if slot is None or slot.startswith(("result", "output")):
        return "Write to a copy: put `a = a.clone()` before this line."
    fix = "Give the earlier op a `.clone()`, or write after backward."
    return fix + " To fill a tensor piece by piece, `torch.stack` a list." * (write.name == "__setitem__")


def _is_side_branch(node: Any, backward: Backward, owner: str) -> bool:
    """Whether a cut here would take the gradient from this model alone, and leave the loss some."""
    names = Names()

    def owned(nodes: Any) -> list[bool]:
        leaves = [storage_of(n.variable) for n in nodes if type(n) is _torch.Accumulator]
        return [(names.memory(leaf)[0] or "").startswith(f"{owner}.") for leaf in leaves]

    return all(owned(walk([node]))) and not all(owned(backward.nodes))


def _newer(node: Any, than: Op) -> bool:
    op = origin_of(node).op
    return op is not None and op.tick > than.tick


def _leaf(call: Call) -> Finding:
    written = next((t for t in (*call.targets, *call.inputs) if t.requires_grad), None)
    name, parameters = Names().memory(None if written is None else storage_of(written))
    leaf = f"`{name}` is" if name else "the tensor is"
    view = " through a view," if written is not None and _torch.view_base(written) is not written else ""
    message = f"{leaf} a leaf that requires grad, and was written in place{view} while autograd was recording"
    fix = (
        "If this sets or updates the value, do it under `with torch.no_grad():`. "
        "If gradients should flow through it, write to a `.clone()`."
    )
    if getattr(call.op.layer and call.op.layer(), "inplace", False):
        fix = f"Build this {call.op.by} with `inplace=False`, or pass it a `.clone()`."
    spans = cause_spans(call.op.site, f"written here by {call.op.by}, and refused")
    return Finding("leaf_inplace", message, fix, spans, parameters)
