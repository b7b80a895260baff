"""Replacements that can be taken back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableMapping
from types import ModuleType
from typing import Any, TypeVar

from .changes import Change, namespaces, rebind
from .site import Site

_Wrapper = TypeVar("_Wrapper", bound=Callable[..., Any])


class Patcher:
    """Makes the changes of one fix, and remembers how to undo them."""

    def __init__(self) -> None:
        self.is_live = True
        # Set by a fix whose probe had to wait for the device, and then found no gap: the reason.
        self.retired: str | None = None
        # (old, new) for each function of a module: others may hold it through `from x import y`.
        self.swaps: list[tuple[object, object]] = []
        self._undo_steps: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set or add an attribute of a module, class or object."""
        self.on_undo(Change(owner, name, value).undo)

    def set_item(self, table: MutableMapping[Any, Any], key: object, value: object) -> None:
        self.on_undo(Change(table, key, value, is_item=True).undo)

    def around(
        self, owner: object, name: str, tables: Iterable[MutableMapping[Any, Any]] = ()
    ) -> Callable[[_Wrapper], _Wrapper]:
        """Decorator: calls of this function, method or property go to `wrapper(original, ...)`.

        The wrapper gets a parameter that has a default by keyword, and the others by position. `tables` are
        those that hold the function by value.
        """

        def install(wrapper: _Wrapper) -> _Wrapper:
            site = Site.of(owner, name)
            site.add(wrapper, owner, name, tables)
            swaps = [(site.original, site.replacement)] if isinstance(owner, ModuleType) else []
            self.swaps += swaps

            def remove() -> None:
                site.remove(wrapper)
                if swaps and site.is_in_use:
                    self.swaps.remove(swaps[0])

            self.on_undo(remove)
            return wrapper

        return install

    def replace_aliases(self) -> None:
        """For a function that was imported long before its fix, perhaps by `from x import y as z`."""
        rebind(self.swaps, namespaces())

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        undo_all([self])


def undo_all(patchers: Iterable[Patcher]) -> None:
    """In this order. The search of all modules for the replacements is slow, so it is made only once."""
    swaps = []
    for patcher in patchers:
        patcher.is_live = False
        while patcher._undo_steps:
            patcher._undo_steps.pop()()
        swaps += patcher.swaps
        patcher.swaps.clear()
    rebind(((new, old) for old, new in swaps), namespaces())
