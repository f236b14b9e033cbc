"""Containers that keep nothing alive, and run no Python code when an entry dies.

Those of the `weakref` module remove an entry in a Python callback. A Ctrl-C that arrives during one is
printed and then ignored. Here the callback is `dict.pop` itself, which no signal can interrupt.

Never refer to a tensor weakly: `torch.utils.swap_tensors` refuses such a tensor. Refer to its storage.
"""

import weakref
from functools import partial
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def ref_that_removes(target: K, entries: dict[Any, Any], key: Any) -> weakref.ref[K]:
    """A weak reference to `target` that takes `key` out of `entries` when the target dies."""
    # The callback is given the dead reference, which `pop` takes as its default.
    return weakref.ref(target, partial(entries.pop, key))


class WeakMap(Generic[K, V]):
    """A map whose entries go when their keys do. Keys are told apart by identity, so any object will do."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[K], V]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, key: K, value: V) -> None:
        old = self._entries.get(id(key))
        reference = old[0] if old else ref_that_removes(key, self._entries, id(key))
        self._entries[id(key)] = (reference, value)

    def get(self, key: K | None) -> V | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def setdefault(self, key: K, default: V) -> V:
        if id(key) not in self._entries:
            self[key] = default
        return self._entries[id(key)][1]

    def discard(self, key: K) -> None:
        self._entries.pop(id(key), None)

    def items(self) -> list[tuple[K, V]]:
        pairs = [(reference(), value) for reference, value in self._entries.copy().values()]
        return [(key, value) for key, value in pairs if key is not None]

    def values(self) -> list[V]:
        return [value for _, value in self._entries.copy().values()]
