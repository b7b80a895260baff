"""Replaces a value, in such a way that several replacements of it can be undone in any order."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Iterator, MutableMapping
from types import ModuleType
from typing import Any

# Nothing is imported while it is held, so it cannot wait for a module's lock.
lock = threading.RLock()

_ABSENT = object()
_live: dict[tuple[int, object], list[Change]] = {}


class Change:
    """Replaces an attribute of a module, class or object, or with `is_item` an entry of a table."""

    def __init__(self, owner: Any, key: Any, value: object, is_item: bool = False) -> None:
        self._owner, self._key, self._value, self._is_item = owner, key, value, is_item
        with lock:
            self._previous = self._read()
            self._write(value)
            _live.setdefault((id(owner), key), []).append(self)

    def undo(self) -> None:
        with lock:
            stack = _live[id(self._owner), self._key]
            place = stack.index(self)
            del stack[place]
            if place < len(stack):
                if stack[place]._previous is self._value:
                    stack[place]._previous = self._previous
            elif self._read() is self._value:  # what someone else has put there is not ours to undo
                self._write(self._previous)

    def _read(self) -> object:
        return (self._owner if self._is_item else vars(self._owner)).get(self._key, _ABSENT)

    def _write(self, value: object) -> None:
        if self._is_item and value is _ABSENT:
            del self._owner[self._key]
        elif self._is_item:
            self._owner[self._key] = value
        elif value is _ABSENT:
            delattr(self._owner, self._key)
        else:
            setattr(self._owner, self._key, value)


def rebind(swaps: Iterable[tuple[object, object]], tables: Iterable[MutableMapping[Any, Any]]) -> None:
    """Replaces each old object by the new one wherever a table holds it. This is slow over all modules."""
    replacements = {id(old): new for old, new in swaps}
    for table in tables if replacements else ():
        if not replacements.keys().isdisjoint(map(id, list(table.values()))):
            for name, value in list(table.items()):
                if id(value) in replacements:
                    table[name] = replacements[id(value)]


def namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        # Neither `isinstance` nor `vars`: any attribute access would wake a lazy module.
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")
