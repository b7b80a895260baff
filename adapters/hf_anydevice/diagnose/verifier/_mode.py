"""Sees every operator call below autograd, and hands the new ones to the verifier."""

from __future__ import annotations

import contextlib
import enum
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from ..._modes import is_traced
from ...ops import schemas
from ._places import Places
from ._schedule import Schedule, signature

# Like views, these compute nothing. They allocate, or answer a question about a tensor's layout.
_COMPUTES_NOTHING = re.compile(
    r"(new_)?empty.*|_efficientzerotensor|_?resize.*|set_?|_?unsafe_(view|split.*)|lift.*|_?pin_memory"
    r"|is_(?!nonzero).*|sym_.*|_has_.*|_use_.*|_fused_sdp_choice|.*assert.*|record_stream|_linalg_check_errors"
)


class _Role(enum.Enum):
    COMPUTES = enum.auto()
    COMPUTES_NOTHING = enum.auto()
    # Written in terms of others. Autograd takes it apart, so it arrives whole only in inference mode.
    FORMULA = enum.auto()
    # Our product with a packed matrix, whose kernel calls torch's operators.
    PACKED = enum.auto()
    # A collective or a library's own operator, which it may not be safe to repeat.
    FOREIGN = enum.auto()


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, places: Places, schedule: Schedule, run: Callable[..., Any], leave_out: Callable[..., None]
    ) -> None:
        """`run` is handed each call that may need a check, and `leave_out` each that cannot have one."""
        super().__init__()
        self._places, self._settled = places, schedule.settled
        self._run, self._leave_out = run, leave_out

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would stop compiling."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """torch's wrapper would double the cost of a call. `hide_from_compiler` does its job at no cost."""
        return False

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if self._places.is_recording:
            self._places.record()
        role = _role(operator)
        if role is _Role.COMPUTES_NOTHING:
            return operator(*arguments, **options)
        if types and any(kind is not Tensor for kind in types):
            # A subclass turns the call into plain ones, which come back here.
            return operator(*arguments, **options) if is_traced() else NotImplemented
        if role is not _Role.COMPUTES:
            if role is _Role.FOREIGN:
                self._leave_out(operator, (arguments, options), "are not torch's own")
                return operator(*arguments, **options)
            if role is _Role.PACKED:
                return self._take_apart(operator, DispatchKey.CompositeExplicitAutograd, arguments, options)
            if _follows_formula(operator, (arguments, options)):
                return self._take_apart(operator, DispatchKey.CompositeImplicitAutograd, arguments, options)
        try:
            key = operator, signature(arguments), signature([*options.items()]) if options else ()
            is_settled = key in self._settled
        except (RuntimeError, TypeError):  # a sparse or nested tensor has no strides
            self._leave_out(operator, (arguments, options), "take sparse or nested tensors")
            return operator(*arguments, **options)
        run = lazy_conjugates()(operator) if arguments and _is_complex(arguments[0]) else operator
        if is_settled:
            return run(*arguments, **options)
        return self._run(key, operator, run, arguments, options)

    def _take_apart(self, operator: Any, key: DispatchKey, arguments: Any, options: dict[str, Any]) -> Any:
        with _autocast_as_outside(operator), self:
            return operator._op_dk(key, *arguments, **options)


@functools.cache
def _role(operator: Any) -> _Role:
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in ("prim", "profiler"):
        return _Role.COMPUTES_NOTHING
    if operator.name() == "hf_anydevice::packed_product":
        return _Role.PACKED
    if operator.namespace != "aten":
        return _Role.FOREIGN
    if _COMPUTES_NOTHING.fullmatch(operator.overloadpacket.__name__):
        return _Role.COMPUTES_NOTHING
    if schemas.has_kernel(operator, "CompositeImplicitAutograd"):
        return _Role.FORMULA
    is_view = schemas.returns_view(operator.__name__.removesuffix(".default"))
    return _Role.COMPUTES_NOTHING if is_view or torch.Tag.inplace_view in operator.tags else _Role.COMPUTES


def _follows_formula(operator: Any, arguments: Any) -> bool:
    """Whether it runs as other operators. It does not if the device has a kernel, as MPS has for `linear`."""
    tensors = schemas.tensors_in(arguments)
    if any(tensor.is_nested or tensor.layout != torch.strided for tensor in tensors):
        return False
    keys = {torch._C._dispatch_key_for_device(tensor.device.type) for tensor in tensors}
    return not any(schemas.has_kernel(operator, key) for key in keys)


@contextlib.contextmanager
def _autocast_as_outside(operator: Any) -> Iterator[None]:
    """torch switches autocast off within a mode. A formula's parts need it, unless it cast for the whole."""
    with torch._C._RestorePythonTLSSnapshot(), contextlib.ExitStack() as stack:  # type: ignore[attr-defined]
        for key in _autocast_keys(operator):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, True))
        yield


@functools.cache
def _autocast_keys(operator: Any) -> list[DispatchKey]:
    names = [name for name in DispatchKey.__members__ if name.startswith("Autocast")]
    return [getattr(DispatchKey, name) for name in names if schemas.has_kernel(operator, name)]


def _is_complex(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_complex


@contextlib.contextmanager
def lazy_conjugates() -> Iterator[None]:
    """torch switches lazy conjugation off within a mode, but some of its own kernels rely on it."""
    allow = torch._C._SetExcludeDispatchKeyGuard
    with allow(DispatchKey.Conjugate, False), allow(DispatchKey.Negative, False):
        yield
