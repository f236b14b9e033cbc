"""graph_freed: which earlier backward released what this one needs."""

from typing import Any

from gradclinic import _torch
from gradclinic._torch import creation_order
from gradclinic.explain.history import users_of
from gradclinic.explain.recorder import Family, Recorder
from gradclinic.explain.records import Backward, Call, Pass, origin_of, site_of_node, storage_of
from gradclinic.explain.report import Finding, cause_spans, span
from gradclinic.graph.nodes import saved_tensors, walk


class Freed(Family):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._first_node = _torch.next_sequence_number()

    def before_backward(self, backward: Backward) -> None:
        """Note what was freed before recording began. Afterwards it would look like this pass's own work."""
        old = [node for node in backward.nodes if creation_order(node) < self._first_node]
        for node in walk(node for node in old if "freed" in _states(node)):
            origin_of(node).freed_unseen = _states(node) <= {"freed"}

    def diagnose(self, error: BaseException, during: Call | Backward | None) -> Finding | None:
        if "backward through the graph a second time" not in str(error) or not isinstance(during, Backward):
            return None
        failure = span("failure", during.run.op.site, "needed again here")
        # The engine runs the newest node first, so the newest freed node is the one that raised.
        node = max(filter(_lost_something, during.nodes), key=creation_order, default=None)
        origin = node and origin_of(node)
        if origin:
            origin.raised = True
        if not origin or not origin.freed_by:
            message = "this graph was freed before recording began, so the line that freed it is not known"
            fix = "Record from the forward pass on, so that the first backward is seen too."
            return Finding("graph_freed", message, fix, failure)

        first, saver = origin.freed_by, origin.op
        again = first.op.site is not None and first.op.site == during.run.op.site and not first.nested
        shared, user = _border(during, node)
        spans = span("origin", saver and saver.site, f"saved here by {saver and saver.by}")
        joint = site_of_node(shared)
        if joint and not any(joint.place == (s.file, s.line) for s in spans):
            spans += span("origin", joint, "both passes go through this result")
        label = "freed here, the previous time round" if again else "freed here"
        spans += cause_spans(first.op.site, label, during.run.op.site)
        reuse = user and site_of_node(user)
        if reuse and not any(reuse.place == (s.file, s.line) for s in spans + failure):
            spans += span("related", reuse, "the old graph joins the new one here")
        whose = f"what {saver.by} saved" if saver else "a graph built before recording began"
        message = f"backward needs {whose}, which an earlier {first.op.name} has already freed"
        return Finding("graph_freed", message, self._fix(during, node, first, again, user), spans + failure)

    def _fix(self, backward: Backward, node: Any, first: Pass, again: bool, user: Any) -> str:
        if first.nested:
            return "Pass `use_reentrant=False`, or hand the checkpointed function this tensor as an argument."
        if not first.accumulates:
            return (
                "If the gradient is part of the loss, pass `create_graph=True` to `autograd.grad`. "
                "If it is only looked at, pass `retain_graph=True`."
            )
        if user is None and again:
            return "Run the forward pass again before each backward: one graph serves one backward."
        if again:
            old = site_of_node(node)
            if old and any(site_of_node(n) == old and not origin_of(n).freed_by for n in backward.nodes):
                return (
                    "Something carries its graph into the next iteration. If it is a hidden state or a "
                    "running total, `.detach()` it; if it collects one step's losses, empty it each time."
                )
            return (
                "This result was computed once and serves several backward calls. Compute it anew for each, "
                "or add the losses and call backward once; or detach it, if its source needs no training."
            )
        leaves = [n.variable for n in walk([node]) if type(n) is _torch.Accumulator]
        writes = [self.recorder.last_writes.get(s) for s in map(storage_of, leaves) if s is not None]
        if any(write and write.op.tick > first.op.tick for write in writes):
            return (
                "If the second loss should not train the shared part, detach the result that both use. If it "
                "should, add the losses and call backward once, before any step. `retain_graph=True` will "
                "not do: the weights have changed since."
            )
        return (
            "If only one loss should train the shared part, give the other a detached copy of its result. "
            "If both should, add them and call backward once, or pass `retain_graph=True` to the first."
        )


def _states(node: Any) -> set[str]:
    return {saved.state for saved in saved_tensors(node)}


def _lost_something(node: Any) -> bool:
    """Whether an earlier pass took from this node. The failed pass's own freeing is not yet on record."""
    origin = origin_of(node)
    if origin.freed_by is None and not origin.freed_unseen:
        return False
    return "freed" in _states(node) if origin.saves is None else origin.saves


def _border(backward: Backward, failed: Any) -> tuple[Any, Any]:
    """The last freed node on a path from the failed node to the loss, and the fresh node that uses it."""
    users = users_of(backward.nodes)
    node = failed
    while node in users:
        fresh = [user for user in users[node] if origin_of(user).freed_by is None]
        if fresh:
            return node, min(fresh, key=creation_order)
        node = users[node][0]
    return node, None
