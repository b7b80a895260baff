"""Puts cheap tests in front of a device's kernel. A call that meets none reaches that kernel unchanged."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import schemas
from .kernels import override, stock_kernel

_KEYS = torch._C.DispatchKey
_NUMBERS = frozenset({bool, int, float, complex})
# No tensor has this key, so a kernel under it runs only when it is called by name.
_SPARE_KEY = "TESTING_ONLY_GenericWrapper"
_BELOW_SELECTION = torch._C._dispatch_keyset_full_after(_KEYS.BackendSelect)

_waiting = threading.local()
# A kernel may be taken back while it runs, so torch must not free it.
_kept: list[object] = []


class Test(NamedTuple):
    """Both functions take the operator's arguments. `take` may still answer `NotImplemented`."""

    meets: Callable[..., object]
    take: Callable[..., Any]
    # `meets` is asked only if the leading tensors have a side of this length, and so many elements in all.
    long_side: int = 0
    elements: int = 0


class Guard:
    """Below autograd it sees backward passes and compiled graphs too. Above, autograd sees what it calls."""

    def __init__(self, operator: Any, key: str, above_autograd: bool = False) -> None:
        self._tests: Sequence[Test] = ()
        self._measures = False
        self._key = getattr(_KEYS, key)
        kinds = (str(parameter.type) for parameter in operator._schema.arguments)
        self._tensor_count = len(list(itertools.takewhile("Tensor".__eq__, kinds)))
        self._operator = operator
        self._library = torch.library.Library(operator.namespace, "IMPL")
        # Both are fetched first, since a kernel at one key changes what torch finds at the other.
        keys = (f"Autograd{key}", key) if above_autograd else (key,)
        stocks = [stock_kernel(operator, place) for place in keys]
        for place, stock in zip(keys, stocks, strict=True):
            if stock := stock or (stocks[0] if above_autograd else None):
                lay_over(self._library, operator, functools.partial(self._run, stock), place)
            else:
                lay_over(self._library, operator, self._run_for_any_device, "BackendSelect")

    def ask(self, tests: Sequence[Test]) -> None:
        self._measures, self._tests = any(test.long_side or test.elements for test in tests), tests

    def remove(self) -> None:
        self._library._destroy()

    def _run(self, stock: Callable[..., Any], keys: Any, /, *arguments: Any, **options: Any) -> Any:
        """Every call pays for this, so it calls no Python function but the tests."""
        tensors = arguments[: self._tensor_count]
        has_numbers = not _NUMBERS.isdisjoint(map(type, tensors))
        longest = total = 0
        if self._measures:
            tensors = tensors or arguments[0]  # which is a list of them
            longest, total = (
                max(itertools.chain((0,), *map(Tensor.size, tensors))),
                sum(map(Tensor.numel, tensors)),
            )
        for meets, take, long_side, elements in self._tests:
            is_met = longest >= long_side and total >= elements and meets(*arguments, **options)
            if is_met and (result := take(*arguments, **options)) is not NotImplemented:
                return result
        if has_numbers:
            return _with_numbers(functools.partial(stock, keys, *arguments, **options))
        return stock(keys, *arguments, **options)

    def _run_for_any_device(self, keys: Any, /, *arguments: Any, **options: Any) -> Any:
        """An older torch loses a kernel that is overridden, so this stands just above all devices' own."""
        keys = keys & _BELOW_SELECTION
        if keys.highestPriorityTypeId() == self._key:
            return self._run(self._operator.redispatch, keys, *arguments, **options)
        if _NUMBERS.isdisjoint(map(type, arguments[: self._tensor_count])):
            return self._operator.redispatch(keys, *arguments, **options)
        return _with_numbers(functools.partial(self._operator.redispatch, keys, *arguments, **options))


def can_guard(operator: Any, key: str) -> bool:
    """Below autograd. A formula has no derivative of its own, and would lose the one that autograd finds."""
    if schemas.has_kernel(operator, key):
        return True
    is_served = torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key)
    return is_served and not schemas.has_kernel(operator, "CompositeImplicitAutograd")


def lay_over(library: Any, operator: Any, kernel: Callable[..., Any], key: str) -> None:
    """The kernel takes the dispatch keys first. The user can still lay one of their own over it."""
    override(library, operator, kernel, key, with_keyset=True)
    torch.library._impls.discard(f"{operator.name().replace('::', '/')}/{key}")
    if hasattr(torch.library, "get_kernel"):
        _kept.append(torch.library.get_kernel(operator, key))


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """After a graph break the compiler takes up each Python function that runs, even a kernel."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)


def _with_numbers(call: Callable[[], Any]) -> Any:
    """torch hands a Python kernel the 2 of `x * 2` as a number, and takes it back only in a few operators.

    Any tensor that we made of it would promote differently, so the call is made within one of those.
    """
    _waiting.call = call
    with torch._C.DisableTorchFunction():
        _carrier()(0)
    return vars(_waiting).pop("result")


@functools.cache
def _carrier() -> Callable[[int], object]:
    placeholder = torch.empty(0, device="cpu")

    def run(_: int) -> Tensor:
        _waiting.result = vars(_waiting).pop("call")()
        return placeholder

    library, operator = torch.library.Library("aten", "IMPL"), torch.ops.aten._conj.default
    library.impl(operator, run, _SPARE_KEY)
    _kept.append(library)
    return functools.partial(operator._op_dk, torch._C._dispatch_key_parse(_SPARE_KEY))


hide_from_compiler(Guard._run)
hide_from_compiler(Guard._run_for_any_device)
