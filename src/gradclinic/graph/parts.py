"""Find the module calls and the repeats in a graph's ops.

Each part is a stretch of ops in forward order, so folding any of them into a box cannot make a cycle.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from gradclinic.graph.names import Module
from gradclinic.graph.read import Graph

Call = tuple[Module, int, int]  # a module, the leaf that this call used first, and the op that used it

MIN_TURNS = 3
PERIODS_TRIED = 32  # at each place; a constant, so that the search stays linear


@dataclass(frozen=True)
class Part:
    """One op, a module call, a repeat (whose children are its turns), or a run of other parts."""

    kind: Literal["op", "module", "repeat", "run"]
    first: int
    last: int
    children: tuple["Part", ...] = ()
    module: Module | None = None  # for an op, the module that it ran in
    pattern: Hashable = None  # equal for parts that count as repeats of each other


def join(kind: Literal["repeat", "run"], parts: Sequence[Part]) -> Part:
    """One part that spans several."""
    return Part(kind, parts[0].first, parts[-1].last, tuple(parts))


def find_parts(graph: Graph) -> list[Part]:
    """The graph's ops as a forest of module calls. `roll` finds the repeats among siblings."""
    calls = _calls(graph)
    # With many outputs nearly every op has its own set of them, and nothing would count as a repeat.
    few = len(graph.outputs) <= 4

    def nest(ops: list[int], level: int) -> list[Part]:
        parts = []
        for (call, reach), group in itertools.groupby(
            ops, lambda op: (calls[op][level : level + 1], graph.nodes[op].reach if few else 0)
        ):
            members = list(group)
            if call:
                module, children = call[0][0], tuple(nest(members, level + 1))
                parts.append(Part("module", members[0], members[-1], children, module, (module.kind, reach)))
            else:
                outer = calls[members[0]][-1][0] if level else None
                parts += [Part("op", op, op, (), outer, (graph.nodes[op].name, reach)) for op in members]
        return parts

    return nest(list(calls), 0)


def _calls(graph: Graph) -> dict[int, tuple[Call, ...]]:
    """The module calls that each op ran inside.

    Autograd records no modules. An op that uses a parameter is placed in the parameter's module, and any
    other in the calls that the nearest such ops before and after it have in common.
    """
    calls: dict[int, tuple[Call, ...]] = {}
    stands_for = {index: index for index, node in enumerate(graph.nodes) if node.modules}
    current: tuple[Call, ...] = ()
    between: list[int] = []
    for index, node in enumerate(graph.nodes):
        if node.kind != "op":
            continue
        source = next((source for source in node.inputs if source in stands_for), None)
        if source is None:
            calls[index] = ()
            between.append(index)
            continue
        leaf = stands_for[source]
        if len(node.inputs) == 1 and not node.saved:  # a transposed or cast weight is still that weight
            stands_for[index] = leaf
        modules, kept = graph.nodes[leaf].modules, 0
        # Coming back to a module's first parameter begins another call of it.
        while kept < min(len(current), len(modules)) and current[kept][0] == modules[kept]:
            if current[kept][1] == source:
                break
            kept += 1
        calls |= dict.fromkeys(between, current[:kept])
        calls[index] = current = (*current[:kept], *((module, leaf, index) for module in modules[kept:]))
        between = []
    return calls


def roll(parts: Sequence[Part]) -> list[Part]:
    """Replace each stretch that repeats itself with one part."""
    patterns = [part.pattern for part in parts]
    places = defaultdict(list)
    later = []  # for each part, where its later equals begin in `places`
    for index, pattern in enumerate(patterns):
        places[pattern].append(index)
        later.append(len(places[pattern]))

    rolled, start = [], 0
    while start < len(parts):
        best_end, best_period = start, 0
        for again in places[patterns[start]][later[start] : later[start] + PERIODS_TRIED]:
            period, end = again - start, again
            if best_period and period % best_period == 0 and again < best_end:
                continue
            while end < len(parts) and patterns[end] == patterns[end - period]:
                end += 1
            # The last layer of a stack counts as a turn, though the ops between layers do not follow it.
            spare = (end - start) % period
            if not (spare and _has_module(parts[end - spare : end])) or _has_module(
                parts[start + spare : again]
            ):
                end -= spare
            if end - start > period * (MIN_TURNS - 1) and end > best_end:
                best_end, best_period = end, period
        if best_period:
            turns = [
                parts[at : min(at + best_period, best_end)] for at in range(start, best_end, best_period)
            ]
            rolled.append(join("repeat", [join("run", turn) for turn in turns]))
        else:
            rolled.append(parts[start])
        start = max(best_end, start + 1)
    return rolled


def _has_module(parts: Sequence[Part]) -> bool:
    return any(part.kind == "module" for part in parts)
