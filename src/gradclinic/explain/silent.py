"""silent_overwrite: a saved tensor's values changed, and no version check objected.

A write that the version counter may miss is compared by value, before and after. So a write that changes
nothing, touches another part of the storage or is undone before backward raises no alarm.
"""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from gradclinic import _torch
from gradclinic._torch import saved_names
from gradclinic.explain.names import Names
from gradclinic.explain.overwrites import fix_for_write
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import (
    Backward,
    Call,
    Saved,
    origin_of,
    read_saved,
    storage_of,
    watch,
    watchers,
)
from gradclinic.explain.report import Finding, cause_spans, span

# Checkpoints switch the version check off, and read their weights again during backward.
_REREAD, _RECOMPUTED = "read again by a checkpoint", "recomputed by a checkpoint"
# For kinds of node: the slots that only one argument's gradient reads, and which argument that is.
_READ_FOR = {
    "AddmmBackward0": {"mat1": 2, "mat2": 1},
    "MmBackward0": {"self": 1, "mat2": 0},
    "MulBackward0": {"self": 1, "other": 0},
    "ConvolutionBackward0": {"input": 1, "weight": 0},
    "NormBackward0": {"weight": 0},
}
_SHAPE_ONLY = re.compile(r"NllLoss|.*Pool|Gather|.*Pad")  # these save their input for its shape
_MAX_VIEWS = 64  # of one storage, compared at one write: keeps a long loop over one buffer linear
_MAX_SHARED = 2**18  # bytes: a larger tensor in NumPy's memory is not copied on suspicion alone


class Silent(Family):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._found: dict[Any, Finding] = {}
        self._copied = self._unchecked = False  # until these happen, most of the work can be skipped
        self._checkpointed: dict[int, list[Saved]] | None = None  # weights read inside a reentrant checkpoint

    def conclude(self) -> list[Finding]:
        return list(self._found.values())

    def before_change(self, call: Call) -> None:
        if call.name == "checkpoint":
            self._checkpointed = {}
        elif call.collective or call.name in (".data =", "numpy", "__array__"):
            for tensor in call.targets if call.collective else call.args[:1]:
                self._before_handover(call, tensor)
        else:
            for values, group in self._exposed(call):
                self._copy(values, [saved for saved in group if saved.original is None])

    def _before_handover(self, call: Call, tensor: Tensor) -> None:
        """The tensor is about to get other memory, or NumPy or a collective is about to get its memory."""
        for saved in watchers(storage_of(tensor)):
            if saved.name and not saved.change and (call.name != ".data =" or saved.identity == id(tensor)):
                self._copy(_view(saved), [saved])
                saved.change = call.op

    def _copy(self, values: Tensor, group: list[Saved]) -> None:
        original = values.clone() if group else None
        for saved in group:
            saved.original, self._copied = original, True

    def _exposed(self, call: Call) -> list[tuple[Tensor, list[Saved]]]:
        """The saved views that this call may change unnoticed, each with the records that share it."""
        found = []
        for target in call.targets:
            # `.data`, like every alias with a version counter of its own, requires no grad.
            unversioned = not target.requires_grad or "fused" in call.name
            groups = defaultdict(list)
            for saved in watchers(storage_of(target)) if unversioned or self._unchecked else ():
                if saved.name in (_REREAD, _RECOMPUTED) or (unversioned and saved.name):
                    groups[saved.view].append(saved)
            found += [(_view(group[0]), group) for group in list(groups.values())[:_MAX_VIEWS]]
        return found

    def after_call(self, call: Call) -> None:
        for values, group in self._exposed(call) if call.targets and not call.collective else ():
            originals = {id(saved.original): saved.original for saved in group if saved.original is not None}
            changed = {key for key, original in originals.items() if not _same(original, values)}
            for saved in group:
                if id(saved.original) not in changed:
                    saved.change = saved.original = None
                    continue
                saved.change = saved.change or call.op
                if saved.name == _RECOMPUTED:
                    self._report(saved, None, None)
        if call.packed or self._checkpointed is not None:
            self._watch_checkpoint(call)
        for tensor in call.inputs if call.nodes else ():
            # Memory that torch may not resize belongs to someone else, whose writes are out of sight.
            storage = None if tensor.requires_grad else storage_of(tensor)
            if storage is not None and not storage.resizable() and storage.nbytes() <= _MAX_SHARED:
                self.recorder.graph.watch_saved()
                for saved in (s for node in call.nodes for s in origin_of(node).saved if s() is storage):
                    self._copy(_view(saved), [saved])

    def _watch_checkpoint(self, call: Call) -> None:
        self._unchecked = True
        weights = {id(t): watch(t, _REREAD, call.op) for t in call.inputs if isinstance(t, nn.Parameter)}
        phase, extra = _torch.checkpoint_phase(), []
        if call.name == "checkpoint":
            weights, self._checkpointed, phase = self._checkpointed or {}, None, "forward"
        elif self._checkpointed is not None:
            self._checkpointed |= weights
        if phase == "forward":
            extra = [saved for group in weights.values() for saved in group]
        elif phase == "recompute" and call.nodes and "result" in saved_names(call.nodes[0].__class__):
            extra = watch(call.outputs[0], _RECOMPUTED, call.op)
        if call.nodes:
            origin_of(call.nodes[0]).saved += tuple(extra)

    def before_backward(self, backward: Backward) -> None:
        for node in backward.nodes if self._copied else ():
            for saved in origin_of(node).saved:
                if saved.original is None or not saved.name or not _matters(node, saved.name, backward):
                    continue
                if saved.name in (_REREAD, _RECOMPUTED):
                    values = [] if saved() is None else [_view(saved)]
                else:
                    values = read_saved(node, saved.name)  # none if stale: torch will say so itself
                seen = (lambda t: t > 0) if type(node).__name__.endswith("ReluBackward0") else (lambda t: t)
                if values and not any(_same(seen(saved.original), seen(value)) for value in values):
                    self._report(saved, node, backward, storage_of(values[0]) if len(values) == 1 else None)

    def _report(self, saved: Saved, node: Any, backward: Backward | None, storage: Any = None) -> None:
        write, saver, failure = saved.change, saved.op, backward.run.op.site if backward else None
        key = (write and write.site) or saver.site
        if key in self._found:
            return
        name, parameters = Names().memory(saved() if storage is None else storage)
        subject = f"`{name}`" if name else f"a saved tensor of shape {list(saved.view[2])}"
        spans = span("origin", saver.site, f"saved here by {saver.by}")
        if write is None or write.name in ("numpy", "__array__"):
            why = "Writes from outside torch, as through NumPy, move no version"
            spans += span("cause", write and write.site, "NumPy got its memory here")
            fix = "Give one side a copy: `torch.tensor(array)`, or `tensor.numpy().copy()`."
        else:
            unchecked = saved.name in (_REREAD, _RECOMPUTED)
            why = "A checkpoint checks no versions" if unchecked else "This write moves no version"
            spans += cause_spans(write.site, f"overwritten here by {write.by}", saver.site, failure)
            fix = fix_for_write(write, node, saved.name, backward, name if parameters else None)
        spans += span("failure", failure, "used here, with the new values")
        message = (
            f"{subject} changed before backward used it. {why}, so nothing raised; the gradients are wrong"
        )
        self._found[key] = Finding("silent_overwrite", message, fix, spans, parameters)


def _matters(node: Any, name: str, backward: Backward) -> bool:
    """Whether a gradient that is asked for depends on this slot. Layers save more than backward reads."""
    kind = type(node).__name__
    if kind.endswith("NormBackward0") and name.startswith("running_"):
        return not _torch.saved_value(node, "training")
    if name == "self" and _SHAPE_ONLY.match(kind):
        return False
    edges = next((edges for suffix, edges in _READ_FOR.items() if kind.endswith(suffix)), {})
    if name not in edges:
        return name != "bias" or not edges
    child = node.next_functions[edges[name]][0]
    asked = [tensor.grad_fn for tensor in backward.inputs if isinstance(tensor, Tensor)]
    return child is not None and (child in backward.nodes or child in asked)


def _view(saved: Saved) -> Tensor:
    """What stands now where the saved tensor lies."""
    storage: Any = saved()
    dtype, offset, shape, stride = saved.view
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, stride)


def _same(original: Tensor, now: Tensor) -> bool:
    """Equal but for the rounding that adding a step and taking it away again leaves."""
    if (original.shape, original.dtype, original.device) != (now.shape, now.dtype, now.device):
        return True  # moved or cast: torch has errors of its own for that
    if original.is_meta or torch.equal(original, now):
        return True
    if not original.is_floating_point():
        return False
    rounding = 2 * torch.finfo(original.dtype).eps * original.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(original, now.detach(), rtol=0, atol=rounding, equal_nan=True)
