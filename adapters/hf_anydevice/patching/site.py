"""A site is one wrapped function. It has one replacement, however many fixes wrap it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, MutableMapping
from types import BuiltinFunctionType, ModuleType
from typing import Any

from .changes import Change, lock, namespaces, rebind
from .wrapper import Original, Parameters, imitate, stack

# Never emptied: whoever holds a replacement, as accelerate's hooks do, gets the fixes back with `activate()`.
_sites: dict[tuple[int, int], Site] = {}


class Site:
    def __init__(self, owner: object, original: Any) -> None:
        self._owner = owner  # keeps the id in `_sites` from being used again
        self.original = original
        self.call = self._function = _function_of(original)
        self._parameters = Parameters(self._function)
        self.replacement = _of_the_same_kind(original, imitate(self._function, self._parameters, self))
        _share_torchscript_operator(original, self.replacement)
        self._wrappers: list[Original] = []
        self._change: Change | None = None
        self._tables: list[MutableMapping[Any, Any]] = []

    @staticmethod
    def of(owner: object, name: str) -> Site:
        """A module's function has one site, through whichever module it is reached."""
        home = 0 if isinstance(owner, ModuleType) else id(owner)
        with lock:
            # The redirect hides some of a module's functions behind properties of its class.
            is_own = isinstance(owner, ModuleType) and name in vars(owner)
            current = vars(owner)[name] if is_own else inspect.getattr_static(owner, name)
            if (home, id(current)) not in _sites:
                site = Site(owner, current)
                _sites[home, id(current)] = _sites[home, id(site.replacement)] = site
            return _sites[home, id(current)]

    @property
    def is_in_use(self) -> bool:
        return bool(self._wrappers)

    def add(self, wrapper: Original, owner: object, name: str, tables: Iterable[Any]) -> None:
        """The wrapper that is added last runs first. One that several fixes add runs only once."""
        self._parameters.check_wrapper(wrapper)
        with lock:
            if self._change is None:
                self._change = Change(owner, name, self.replacement)
            if isinstance(owner, ModuleType):
                for namespace in namespaces():
                    if namespace.get(name) is self.original:
                        namespace[name] = self.replacement
                self._make_picklable(owner, name)
                self._tables.append(vars(owner))  # it may have an alias there
            self._tables += tables
            rebind([(self.original, self.replacement)], self._tables)
            self._wrappers.append(wrapper)
            self._compose()

    def remove(self, wrapper: Original) -> None:
        with lock:
            self._wrappers.remove(wrapper)
            self._compose()
            if not self._wrappers and self._change is not None:
                self._change.undo()
                rebind([(self.replacement, self.original)], self._tables)
                self._change, self._tables = None, []

    def _compose(self) -> None:
        self.call = stack(dict.fromkeys(self._wrappers), self._function)
        if (self._function.__module__ or "").startswith("torch"):
            _make_dynamo_look_again()

    def _make_picklable(self, module: ModuleType, name: str) -> None:
        """pickle stores a function by its name, so the replacement takes the name that leads to it."""
        if getattr(self.replacement, "__qualname__", name) != name:
            self.replacement.__module__, self.replacement.__qualname__ = module.__name__, name


def _share_torchscript_operator(original: object, replacement: object) -> None:
    """TorchScript knows torch's builtins by identity, and has no source to compile in their place."""
    builtins = sys.modules.get("torch.jit._builtins") if isinstance(original, BuiltinFunctionType) else None
    if builtins and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(replacement, operator)


def _make_dynamo_look_again() -> None:
    """It lists torch's functions by identity, once, and cannot trace one that is not on the list."""
    if list_rules := getattr(sys.modules.get("torch._dynamo.trace_rules"), "get_torch_obj_rule_map", None):
        list_rules.cache_clear()


def _function_of(descriptor: Any) -> Original:
    if isinstance(descriptor, staticmethod | classmethod):
        return descriptor.__func__
    if isinstance(descriptor, functools.cached_property):
        return descriptor.func
    return descriptor.fget if isinstance(descriptor, property) and descriptor.fget else descriptor


def _of_the_same_kind(descriptor: Any, function: Original) -> Any:
    if isinstance(descriptor, staticmethod | classmethod):
        return type(descriptor)(function)
    if isinstance(descriptor, functools.cached_property):
        cached = functools.cached_property(function)
        cached.attrname = descriptor.attrname
        return cached
    return descriptor.getter(function) if isinstance(descriptor, property) else function
