"""The part of a graph that lies behind the outputs of a backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradclinic import _torch
from gradclinic.explain.record.origins import KEY, Origin, origin_of, unfold

LEAF = Origin(edges=())  # no call makes a leaf's node and no pass frees it, so they all share this history


class Survey:
    """What every backward needs to know of its graph, found without unfolding anything."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.leaves: list[tuple[Tensor, Any]] = []  # each with its node
        self.origins: list[Origin] = []
        self.folded: list[Origin] = []
        self.unrecorded: list[Any] = []  # the nodes that no recorded call has made
        seen = {None}
        # Edges to follow, with the numbers of the inner nodes that may lie behind them.
        waiting: list[tuple[Sequence[tuple[Any, int]], Sequence[int]]] = [([(root, 0) for root in roots], ())]
        for edges, inner in waiting:
            for node, _ in edges:
                if node in seen:
                    continue
                seen.add(node)
                if type(node) is _torch.Accumulator:
                    self.leaves.append((node.variable, node))
                    continue
                origin = node.metadata.get(KEY)
                if origin is None:
                    if _torch.creation_order(node) in inner:
                        waiting.append((node.next_functions, inner))
                        continue
                    origin = origin_of(node)
                self.origins.append(origin)
                if origin.op is None:
                    self.unrecorded.append(node)
                    waiting.append((origin.edges, inner))
                elif origin.is_folded:
                    self.folded.append(origin)
                    waiting.append((origin.edges, origin.op.numbers))
                else:
                    waiting.append((origin.edges, ()))


def nodes_behind(roots: Sequence[Any], oldest_tick: int = 0) -> dict[Any, Origin]:
    """All the nodes from these on, depth first and unfolded, but for those made before `oldest_tick`."""
    nodes: dict[Any, Origin] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node is None or node in nodes:
            continue
        origin = LEAF if type(node) is _torch.Accumulator else origin_of(node)
        if origin.op is None or origin.op.tick >= oldest_tick:
            unfold(origin)
            nodes[node] = origin
            stack += [child for child, _ in reversed(origin.edges)]
    return nodes
