"""The repair for a write between a forward and its backward, whether or not torch noticed it."""

from collections.abc import Iterable
from typing import Any

from gradclinic.explain.record.effects import Effect
from gradclinic.explain.record.events import Backward, Op
from gradclinic.explain.record.memory import storage_of
from gradclinic.explain.record.names import Names
from gradclinic.explain.record.nodes import site_of_node
from gradclinic.explain.wording import doer
from gradclinic.graph.nodes import leaves_among, walk

_SIGNS = {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/"}


def fix_for_write(write: Op, node: Any, slot: str, backward: Backward | None, weight: str | None) -> str:
    """`node` saved the tensor in `slot`. `weight` is the tensor's name, if it is a parameter."""
    if write.effect is Effect.EMBED:
        return "An Embedding with `max_norm` rewrites its weight on lookup. Use `weight.clone()` elsewhere."
    if write.effect is Effect.BUFFER_BROADCAST:
        return "Run both inputs through one DDP forward, or call backward after each forward."
    if backward and node and (weight or write.effect is Effect.STEP):
        return _fix_for_update(write, node, backward, weight)
    if is_inplace_layer(write):
        return f"Build this {doer(write)} with `inplace=False`."
    if write.name in _SIGNS:
        return f"Compute a new tensor, as in `a = a {_SIGNS[write.name]} b`, instead of writing in place."
    if not slot or slot.startswith(("result", "output")):  # no clone of an input would protect it
        return "Write to a copy: put `a = a.clone()` before this line."
    fix = "Give the earlier op a `.clone()`, or write after backward."
    if write.effect is Effect.SET_ITEM:
        fix += " To fill a tensor piece by piece, `torch.stack` a list."
    return fix


def is_inplace_layer(op: Op) -> bool:
    """Whether the op ran in a layer such as `nn.ReLU(inplace=True)`."""
    return getattr(op.layer, "inplace", False)


def _fix_for_update(update: Op, node: Any, backward: Backward, weight: str | None) -> str:
    ops = [origin.op for origin in backward.nodes.values() if origin.op]
    same_line_ran_again = any(op.site == site_of_node(node) and op.tick > update.tick for op in ops)
    if same_line_ran_again:
        return (
            "The graph reaches back to before the last update. Detach what you carry from one "
            "iteration to the next, and drop `retain_graph=True`."
        )
    fix = "Finish every backward that needs these weights before the update, or compute this loss after it."
    model = (weight or "").partition(".")[0]
    if weight and _is_side_branch(node, backward, model):
        fix += f" If this loss should not train `{model}`, detach its output instead."
    return fix


def _is_side_branch(node: Any, backward: Backward, model: str) -> bool:
    """Whether a cut at this node would take the gradient from this model alone, and leave the loss some."""
    names = Names()

    def all_belong_to_model(nodes: Iterable[Any]) -> bool:
        leaf_names = [names.memory(storage_of(leaf))[0] or "" for leaf in leaves_among(nodes)]
        return all(name.startswith(f"{model}.") for name in leaf_names)

    return all_belong_to_model(walk([node])) and not all_belong_to_model(backward.nodes)
