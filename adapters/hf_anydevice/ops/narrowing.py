"""Data in float64 on its way to a device that cannot hold it. It is rounded once, as it is moved."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._messages import add_note, warn_once
from .._modes import has_values, is_ordinary, is_traced
from ..backends import Backend
from ..patching import Original
from .float64 import NARROW, names_float64

# Up to here, float32 holds every whole number.
_EXACT_UP_TO = 2**24
_REFUSAL = re.compile(r"Cannot convert a (\w+ Tensor to float64|float64 Tensor to)")


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, TypeError) and _REFUSAL.search(str(error)) is not None


def when_refused(retry: Callable[..., Any]) -> Original:
    """A wrapper that costs a successful call nothing. `retry` is called in the same way."""

    def move(original: Original, /, *arguments: Any, **options: Any) -> Any:
        try:
            return original(*arguments, **options)
        except TypeError as error:
            if not is_refusal(error):
                raise
        return retry(original, *arguments, **options)

    return move


def retry_narrowed(
    error: TypeError,
    function: Original,
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    backend: Backend,
) -> torch.Tensor | None:
    """Repeats a call such as `Tensor.to` or `torch.tensor`, whose data comes first, or returns None."""
    data = arguments[0] if arguments else options.get("data")
    if data is None or not is_refusal(error) or names_float64(function, arguments, options):
        return None
    wide = data if isinstance(data, torch.Tensor) else torch.as_tensor(data, device="cpu")
    if (narrow := narrowed(wide, backend)) is wide:
        if wide.dtype in NARROW and not hasattr(error, "__notes__"):
            add_note(error, "float32 would spoil these values. Rescale them, or keep them on the CPU.")
        return None
    if arguments and wide is data:
        return function(narrow, *arguments[1:], **options)
    return function(*arguments, **options | {"dtype": narrow.dtype})


def narrowed(data: Any, backend: Backend) -> Any:
    """A tensor that float32 would spoil is left as it is, so that the device refuses it."""
    if isinstance(data, torch.Tensor) and data.dtype in NARROW and not _would_be_spoiled(data):
        warn_once(f"{backend.name} has no float64, so such inputs and buffers reach it as float32.")
        return data.to(NARROW[data.dtype])
    if type(data) in (list, tuple):
        return type(data)(narrowed(item, backend) for item in data)
    if isinstance(data, Mapping):
        return {key: narrowed(value, backend) for key, value in data.items()}
    return data


def narrow_buffers_of(model: torch.nn.Module, backend: Backend) -> None:
    for layer in model.modules():
        layer._buffers.update(narrowed(layer._buffers, backend))


def _would_be_spoiled(tensor: torch.Tensor) -> bool:
    if is_traced() or not (is_ordinary(tensor) and has_values(tensor) and tensor.numel()):
        return False
    values = tensor.detach()
    if values.layout != torch.strided:
        values = values.to_sparse().coalesce().values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    sizes = values.abs().nan_to_num(0, 0)
    large = sizes[sizes > _EXACT_UP_TO]
    # Past float32's range, every float64 is a whole number too.
    if ((large == large.floor()) & (large.float().double() != large)).any():
        return True
    # A tail that fades to zero loses nothing beside larger values.
    return bool(sizes.any() and sizes.max() < torch.finfo(torch.float32).tiny)
