"""Replacements that can be taken back."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import ModuleType
from typing import Any, TypeVar

Original = Callable[..., Any]
_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])
_ABSENT = object()
# Code that holds a function keeps using these: the first three are `lru_cache`'s.
_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")


class Patcher:
    """Makes the changes of one fix, and remembers how to undo them."""

    def __init__(self) -> None:
        # Emptied by `undo`. The wrappers hold it in place of this object, which the compiler cannot follow.
        self._live = [True]
        # (old, new) for each function of a module: others may hold it through `from x import y`.
        self.swaps: list[tuple[object, object]] = []
        self._undo_steps: list[Callable[[], object]] = []

    @property
    def is_live(self) -> bool:
        return bool(self._live)

    def set(self, owner: object, name: str, value: object) -> None:
        """Set or add an attribute of a module, class or object."""
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has patched over it, and is not ours to undo
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        self.on_undo(restore)

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        previous = table.get(key, _ABSENT)
        table[key] = value
        self.on_undo(lambda: table.pop(key, None) if previous is _ABSENT else table.update({key: previous}))

    def around(self, owner: object, name: str) -> Callable[[_Wrapper], _Wrapper]:
        """Decorator: calls of this function, method or property go to `wrapper(original, *arguments)`.

        The replacement keeps the name and signature, so it pickles as the original.
        """

        def install(wrapper: _Wrapper) -> _Wrapper:
            current = inspect.getattr_static(owner, name)
            replacement = self._wrap_descriptor(current, wrapper)
            if isinstance(replacement, functools.cached_property):
                replacement.attrname = name
            self.set(owner, name, replacement)
            if isinstance(owner, ModuleType):
                self.swaps.append((current, replacement))
                for namespace in _namespaces():
                    if namespace.get(name) is current:
                        namespace[name] = replacement
            return wrapper

        return install

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        self._live.clear()
        while self._undo_steps:
            self._undo_steps.pop()()
        rebind((new, old) for old, new in self.swaps)
        self.swaps.clear()

    def _wrap_descriptor(self, current: Any, wrapper: Callable[..., Any]) -> Any:
        if isinstance(current, staticmethod | classmethod):
            return type(current)(self._wrap(current.__func__, wrapper))
        if isinstance(current, property):
            return current.getter(self._wrap(current.fget, wrapper))
        if isinstance(current, functools.cached_property):
            return functools.cached_property(self._wrap(current.func, wrapper))
        return self._wrap(current, wrapper)

    def _wrap(self, original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        live = self._live

        @functools.wraps(original)
        def patched(*arguments: Any, **options: Any) -> Any:
            # An undo cannot reach every holder: a partial, or another library's wrapper.
            if live:
                return wrapper(original, *arguments, **options)
            return original(*arguments, **options)

        for method in _CACHE_METHODS:
            if hasattr(original, method):
                setattr(patched, method, getattr(original, method))
        return patched


def rebind(swaps: Iterable[tuple[object, object]]) -> None:
    """Point every module at the new objects, under whatever name. Too slow to do at each import."""
    replacements = {id(old): new for old, new in swaps}
    if not replacements:
        return
    for namespace in _namespaces():
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            for name, value in list(namespace.items()):
                while id(value) in replacements:  # two fixes may have wrapped one function
                    value = namespace[name] = replacements[id(value)]


def _namespaces() -> Iterator[dict[str, Any]]:
    for module in list(sys.modules.values()):
        # Neither `isinstance` nor `vars`: any attribute access would wake a lazy module.
        if issubclass(type(module), ModuleType):
            yield object.__getattribute__(module, "__dict__")
