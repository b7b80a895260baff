"""Builds the function that replaces a wrapped one. It looks like the original, and calls the wrappers."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, Protocol

Original = Callable[..., Any]

# Code that holds an `lru_cache` keeps using these.
_CACHE_METHODS = ("cache_clear", "cache_info", "cache_parameters")
_numbers = itertools.count()


class Target(Protocol):
    call: Original


class Parameters:
    """A function's own parameters, and not those of what it wraps.

    They are handed on by position where they have no default, and else by keyword, whichever way the caller
    gave them. Before `*args` all go by position.
    """

    def __init__(self, function: object) -> None:
        # A builtin has no parameters to copy.
        self.function = function if isinstance(function, FunctionType) else lambda *args, **kwargs: None
        code = self.function.__code__
        names = iter(code.co_varnames)
        self._positional = [next(names) for _ in range(code.co_argcount)]
        self._keyword_only = [next(names) for _ in range(code.co_kwonlyargcount)]
        self._rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
        self._options = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
        # A fix may take a keyword that the function refuses, as packing does. The signature does not show it.
        self.hides_options = not (self._options or hasattr(function, "__wrapped__"))
        self._options += ["**_others_"] * self.hides_options
        defaulted = 0 if self._rest else len(self.function.__defaults__ or ())
        split = max(code.co_argcount - defaulted, code.co_posonlyargcount)
        self._by_position = self._positional[:split]
        self._by_keyword = self._positional[split:] + self._keyword_only

    def declared(self) -> str:
        positional = list(self._positional)
        if count := self.function.__code__.co_posonlyargcount:
            positional.insert(count, "/")
        star = self._rest or ["*"] * bool(self._keyword_only)
        return ", ".join([*positional, *star, *self._keyword_only, *self._options])

    def passed(self) -> str:
        keywords = [f"{name}={name}" for name in self._by_keyword]
        return ", ".join([*self._by_position, *self._rest, *keywords, *self._options])

    def check_wrapper(self, wrapper: Original) -> None:
        """Raises TypeError now, when a fix can still be rolled back, and not at the user's call."""
        signature = inspect.signature(wrapper)
        bind = signature.bind_partial if self._rest else signature.bind
        try:
            bind(self.function, *self._by_position, **dict.fromkeys(self._by_keyword))
        except TypeError as error:
            raise TypeError(f"{self.function.__qualname__} has other parameters now: {error}") from None


def imitate(original: Any, parameters: Parameters, target: Target) -> Original:
    """Each replacement gets its own code object, because torch.compile keeps one cache for each."""
    name = getattr(original, "__qualname__", type(original).__name__)
    # A global: the compiler can follow and guard any object from there, and from a closure not always.
    globals()[target_name := f"_target_{next(_numbers)}"] = target
    # The code that torch 2.4 compiles in its place expects this name among the globals.
    globals()["torch"] = sys.modules.get("torch")
    source = f"def replacement({parameters.declared()}): return {target_name}.call({parameters.passed()})"
    scope: dict[str, Any] = {}
    exec(compile(source, f"{__file__} ({original.__module__}.{name})", "exec"), globals(), scope)
    replacement = functools.update_wrapper(scope["replacement"], original)
    vars(replacement).update(
        {name: getattr(original, name) for name in _CACHE_METHODS if hasattr(original, name)}
    )
    for defaults in ("__defaults__", "__kwdefaults__"):
        setattr(replacement, defaults, getattr(parameters.function, defaults))
    if parameters.hides_options:
        vars(replacement)["__signature__"] = inspect.signature(original)
    return replacement


def stack(wrappers: Iterable[Original], original: Any) -> Original:
    """The wrappers round the original, the last outermost. Each is handed what looks like the original."""
    call = original
    for wrapper in wrappers:
        inner = call if call is original else functools.wraps(original)(_apart(_relay(call), original))
        call = functools.partial(_apart(wrapper, original), inner)
    return call


def _relay(call: Original) -> Original:
    return lambda *arguments, **options: call(*arguments, **options)


def _apart(function: Original, original: Any) -> Original:
    """A copy with its own code object, so that wrappers do not share torch.compile's cache either."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__.replace(co_name=f"around {getattr(original, '__qualname__', '')}")
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
