"""Keep each node's history: the call that made it, what it saved, and the pass that freed it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.weak import TensorWeakRef

from gradclinic import _torch
from gradclinic._torch import creation_order, saved_names
from gradclinic.explain.records import KEY, Call, Op, Origin, Pass, Saved, origin_of, read_saved, watch
from gradclinic.graph.failures import note_failure

# Nodes that do not show what they saved: an in-place op on a view, a Function written in C++.
_OPAQUE = ("CopySlices", "CppFunction")
_MAX_RESULTS = 4096


class Graph:
    """Looks into saved tensors only when a write is coming: most graphs are freed before there is one.

    Holding a node would keep it alive, so the way back to the unread ones is through the results that the
    user still holds. A node that none of those leads to can never run.
    """

    def __init__(self) -> None:
        self._results: list[TensorWeakRef] = []

    def tag(self, call: Call) -> None:
        """Note the call on each node that it made."""
        new = range(call.first_node, _torch.next_sequence_number())
        if not new:
            return
        op, stack = call.op, []
        call.nodes = nodes = []
        call.packed = _torch.pack_hook() is not None
        for output in call.outputs:
            if (last := output.grad_fn) is not None:
                stack.append(last)
                self._results.append(TensorWeakRef(output))
        while stack:
            node: Any = stack.pop()
            if node is not None and creation_order(node) in new and KEY not in (metadata := node.metadata):
                plain = not (call.packed or call.custom or type(node).__name__ in _OPAQUE)
                metadata[KEY] = Origin(op, (), True) if plain else _special_origin(node, call)
                nodes.append(node)
                if len(nodes) < len(new):
                    stack += [child for child, _ in node.next_functions]
        # A Function's result may live on in a collective's thread, and torch 2.8 cannot safely follow a weak
        # reference to a tensor that another thread is freeing.
        if call.custom or len(self._results) > _MAX_RESULTS:
            self.watch_saved()

    def tag_gradients(self, gradients: list[Tensor], op: Op, older: list[Any]) -> None:
        """Note a pass with `create_graph=True` on the nodes that it made, which are none of the `older`.

        Their sequence numbers are no guide: each thread counts its own, and on a GPU the pass runs in a
        thread of the engine's.
        """
        stack, seen = [gradient.grad_fn for gradient in gradients], {None, *older}
        while stack:
            node: Any = stack.pop()
            if node not in seen and type(node) is not _torch.Accumulator:
                seen.add(node)
                if KEY not in node.metadata and not (_torch.pack_hook() or type(node).__name__ in _OPAQUE):
                    node.metadata[KEY] = Origin(op, (), True)
                stack += [child for child, _ in node.next_functions]
        self._results += map(TensorWeakRef, gradients)

    def watch_saved(self) -> None:
        """Start watching every saved tensor that a backward could still need."""
        results, self._results = [result() for result in self._results], []
        # By the base, as asking a stale view for its node would make torch build a new one.
        stack = [_torch.view_base(result).grad_fn for result in results if result is not None]
        while stack:
            node = stack.pop()
            if node is not None and not (origin := origin_of(node)).settled:
                origin.settled = True
                if origin.unread and origin.op:
                    origin.saved += _watch_slots(node, origin.op)
                stack += [child for child, _ in node.next_functions]


def _watch_slots(node: Any, op: Op) -> tuple[Saved, ...]:
    names = saved_names(node.__class__)
    return tuple(s for name in names for tensor in read_saved(node, name) for s in watch(tensor, name, op))


def _special_origin(node: Any, call: Call) -> Origin:
    if type(node).__name__ in _OPAQUE:  # guess that it saved all that it touched
        guesses = [s for tensor in (*call.inputs, *call.outputs) for s in watch(tensor, None, call.op)]
        return Origin(call.op, tuple(guesses), saves=True)
    if call.packed or getattr(call.custom, "clear_saved_tensors_on_access", False):
        return Origin(call.op)  # reading its slots would run the hooks, or use them up
    saved = _watch_slots(node, call.op)
    return Origin(call.op, saved, saves=bool(saved))


def mark_freed(nodes: list[Any], run: Pass) -> None:
    for origin in (origin_of(n) for n in nodes if run.frees and type(n) is not _torch.Accumulator):
        origin.freed_by = origin.freed_by or run
        origin.saved, origin.settled = (), True


def mark_failed(nodes: list[Any]) -> None:
    """Leave word for `draw` of the node that raised, if a family has found it among a failed pass's nodes."""
    failed = next((node for node in nodes if origin_of(node).raised), None)
    if failed is None:
        return
    origin_of(failed).raised = False
    ops = [node for node in nodes if type(node) is not _torch.Accumulator]
    freed = [node for node in ops if origin_of(node).freed_by or origin_of(node).freed_unseen]
    note_failure(failed, _with_users({failed}, users_of(nodes)), freed)
    # What fails inside a reentrant checkpoint is gone with it, so the checkpoint's own node takes the blame.
    if (outer := _torch.running_node()) is not None:
        origin_of(outer).raised = True


def node_of(value: Any) -> Any:
    return value.grad_fn if isinstance(value, Tensor) else value.node


def users_of(nodes: list[Any]) -> dict[Any, list[Any]]:
    """The graph's edges, reversed: for each node, those that took its result."""
    users = defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            users[child].append(node)
    return users


def leading_to(inputs: Sequence[Any], nodes: list[Any]) -> list[Any]:
    """The nodes that run when only the gradients of `inputs` are asked for."""
    users, leaves = users_of(nodes), {id(tensor) for tensor in inputs}
    running = {node for node in nodes if type(node) is _torch.Accumulator and id(node.variable) in leaves}
    running |= {user for node in filter(None, map(node_of, inputs)) for user in users[node]}
    running = _with_users(running, users)
    return [node for node in nodes if node in running]


def _with_users(start: set[Any], users: dict[Any, list[Any]]) -> set[Any]:
    """These nodes, and all that lie between them and the loss."""
    found, stack = set(start), list(start)
    while stack:
        fresh = [user for user in users[stack.pop()] if user not in found]
        found.update(fresh)
        stack += fresh
    return found
