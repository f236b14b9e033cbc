"""Follow each run of the autograd engine: which nodes it runs, which it frees, and which it makes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradclinic import _torch
from gradclinic.explain.record import sites
from gradclinic.explain.record.effects import Effect
from gradclinic.explain.record.events import Backward, Listener, Op, Pass, next_tick
from gradclinic.explain.record.memory import tensors_in
from gradclinic.explain.record.nodes import Origin, origin_of
from gradclinic.explain.record.sites import Site
from gradclinic.graph.failures import note_failure
from gradclinic.graph.nodes import saved_tensors, walk

if TYPE_CHECKING:
    from gradclinic.explain.record.recorder import Recorder

_LEAF = Origin(edges=())  # no call makes a leaf's node and no pass frees it, so they all share this history


class Passes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._first_node = _torch.next_sequence_number()
        self.site: Site | None = None  # of the latest pass that the user started, as opposed to a nested one

    def run_engine(self, engine: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Around the engine, which both `backward()` and `autograd.grad()` end in."""
        recorder, thread = self._recorder, threading.get_ident()
        backward = recorder.observe(self._begin, args, kwargs)
        outermost = _torch.running_node() is None
        # torch takes the mode off on the way here, but checkpoints and hooks run the user's code in backward.
        was_off = _torch.put_mode(recorder.calls)
        try:
            if outermost:
                sites.waiting_in_backward[thread] = sys._getframe(1)
            gradients = engine(*args, **kwargs)
        except BaseException as error:
            if backward is not None:
                recorder.observe(self._fail, backward, error)
            raise
        finally:
            if outermost:
                sites.waiting_in_backward.pop(thread, None)
            if was_off:
                _torch.take_mode(recorder.calls)
        if backward is not None:
            recorder.observe(self._end, backward, gradients)
        return gradients

    def _begin(self, args: Any, kwargs: Any) -> Backward:
        request = _torch.engine_request(args, kwargs)
        name = "backward" if request.accumulates else "autograd.grad"
        outer = _torch.running_node()
        checkpoint = None if outer is None else origin_of(outer).op
        if checkpoint is None:
            op = Op(name, Effect.BACKWARD, sites.here(sys._getframe(1)), next_tick())
        else:
            op = replace(checkpoint, effect=Effect.BACKWARD, tick=next_tick())
        if outer is None:
            self.site = op.site
        run = Pass(op, request.accumulates, frees=not request.retain_graph, nested=outer is not None)
        nodes = _nodes_behind(request.outputs, _oldest_tick(request.inputs))
        last = next(iter(nodes.values()), _LEAF).op
        run.loss = last.site if last else None
        backward = Backward(run, request.outputs, request.inputs, nodes, request.create_graph)
        if request.inputs:
            running = _leading_to(backward)
            nodes = {node: origin for node, origin in nodes.items() if node in running}
            backward = Backward(run, request.outputs, request.inputs, nodes, request.create_graph)
        self._note_freed_unseen(nodes)
        self._recorder.tell(Listener.before_backward, backward)
        return backward

    def _note_freed_unseen(self, nodes: dict[Any, Origin]) -> None:
        """Note what was freed before recording began. Afterwards it would look like this pass's own work."""
        unrecorded = [node for node, origin in nodes.items() if origin.op is None and origin is not _LEAF]
        if not unrecorded:
            return
        old = [node for node in unrecorded if _torch.creation_order(node) < self._first_node]
        for node in walk(node for node in old if "freed" in saved_states(node)):
            origin_of(node).freed_unseen = saved_states(node) <= {"freed"}

    def _end(self, backward: Backward, gradients: Any) -> None:
        backward.gradients = tensors_in(gradients or ())
        if backward.creates_graph:
            accumulated = [leaf.grad for leaf, _ in backward.leaves] if backward.run.accumulates else []
            self._recorder.nodes.tag_gradients(backward.gradients + tensors_in(accumulated), backward.run.op)
        self._recorder.tell(Listener.after_backward, backward)
        _mark_freed(backward.run, backward.nodes.values())

    def _fail(self, backward: Backward, error: BaseException) -> None:
        self._recorder.tell(Listener.backward_failed, backward, error)
        _mark_failed(backward)
        freed = [each for node, each in backward.nodes.items() if each.op and "freed" in saved_states(node)]
        _mark_freed(backward.run, freed)


def node_of(value: Any) -> Any:
    """The node of a tensor or of a `GradientEdge`."""
    return value.grad_fn if isinstance(value, Tensor) else value.node


def root_of(output: Any) -> Any:
    """The node at which a backward from this output starts, even if the output is a leaf."""
    is_leaf = isinstance(output, Tensor) and output.requires_grad and output.grad_fn is None
    return get_gradient_edge(output).node if is_leaf else node_of(output)


def saved_states(node: Any) -> set[str]:
    """The states of the node's saved tensors, as torch has them: live, freed, stale or packed."""
    return {saved.state for saved in saved_tensors(node)}


def _nodes_behind(outputs: Iterable[Any], oldest_tick: int) -> dict[Any, Origin]:
    """The nodes that lead to these outputs, depth first, but for those made before `oldest_tick`."""
    nodes: dict[Any, Origin] = {}
    stack = [root_of(output) for output in outputs][::-1]
    while stack:
        node = stack.pop()
        if node is None or node in nodes:
            continue
        if type(node) is _torch.Accumulator:
            nodes[node] = _LEAF
            continue
        origin = origin_of(node)
        if origin.op is None or origin.op.tick >= oldest_tick:
            nodes[node] = origin
            for child, _ in reversed(origin.edges):
                stack.append(child)
    return nodes


def _oldest_tick(inputs: tuple[Any, ...]) -> int:
    """When the oldest of these tensors was made; 0 if that is not known.

    No older node can lead to them. The engine stops there too, so an inner loop that asks for the gradient of
    its latest weights does not walk through all its earlier steps.
    """
    nodes = [node_of(value) for value in inputs]
    ops = [None if node is None else origin_of(node).op for node in nodes]
    return min((op.tick if op else 0 for op in ops), default=0)


def _leading_to(backward: Backward) -> set[Any]:
    """The nodes that run when only the gradients of the pass's inputs are asked for."""
    asked = set(map(id, backward.inputs))
    last = {node for leaf, node in backward.leaves if id(leaf) in asked}
    for node in filter(None, map(node_of, backward.inputs)):
        last.update(backward.users.get(node, ()))
    return _with_users(last, backward)


def _with_users(start: set[Any], backward: Backward) -> set[Any]:
    """These nodes, and all that lie between them and the loss."""
    found, stack = set(start), list(start)
    while stack:
        fresh = [user for user in backward.users.get(stack.pop(), ()) if user not in found]
        found.update(fresh)
        stack += fresh
    return found


def _mark_freed(run: Pass, origins: Iterable[Origin]) -> None:
    if not run.frees:
        return
    for origin in origins:
        if origin is not _LEAF:
            origin.freed_by = origin.freed_by or run
            origin.saved = ()


def _mark_failed(backward: Backward) -> None:
    """Leave word for `draw` of the node that raised, if it is known."""
    failed = backward.raised_at
    for node, origin in backward.nodes.items():
        if origin.failed_inside:
            failed, origin.failed_inside = node, False
    if failed is None:
        return
    freed = [node for node, origin in backward.nodes.items() if origin.freed_by or origin.freed_unseen]
    note_failure(failed, _with_users({failed}, backward), freed)
    # What fails inside a reentrant checkpoint is gone with it, so the checkpoint's own node takes the blame.
    if (outer := _torch.running_node()) is not None:
        origin_of(outer).failed_inside = True
