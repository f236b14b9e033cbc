"""The part of a graph that lies behind the outputs of a backward."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradclinic import _torch
from gradclinic.explain.record.origins import KEY, Edge, Origin, origin_of, unfold

LEAF = Origin(edges=())  # no call makes a leaf's node and no pass frees it, so they all share this history


class Survey:
    """What every backward needs to know of its graph, found without unfolding anything."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self.leaves: list[tuple[Tensor, Any]] = []  # each with its node
        self.origins: list[Origin] = []
        self.folded: list[Origin] = []
        self.unrecorded: list[Any] = []  # the nodes that no recorded call has made
        seen = {None}
        edges = [(root, 0) for root in roots]
        for node, _ in edges:
            if node in seen:
                continue
            seen.add(node)
            if type(node) is _torch.Accumulator:
                self.leaves.append((node.variable, node))
                continue
            origin = origin_of(node)
            self.origins.append(origin)
            if origin.op is None:
                self.unrecorded.append(node)
                edges += origin.edges
            elif origin.is_folded:
                self.folded.append(origin)
                edges += _edges_past_inner_nodes(origin, origin.op.numbers)
            else:
                edges += origin.edges


def _edges_past_inner_nodes(origin: Origin, numbers: range) -> list[Edge]:
    """The edges that lead from the nodes that are folded into this one to any others."""
    first, end = numbers.start, numbers.stop  # two comparisons are quicker than `in`
    found, seen = [], {None}
    stack = list(origin.edges)
    while stack:
        edge = stack.pop()
        node = edge[0]
        if node in seen:
            continue
        seen.add(node)
        has_its_number = type(node) is not _torch.Accumulator and first <= _torch.creation_order(node) < end
        if has_its_number and (origin.is_sealed or KEY not in node.metadata):
            stack += node.next_functions
        else:
            found.append(edge)
    return found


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
