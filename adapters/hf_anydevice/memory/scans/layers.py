"""Decides for each call of a hybrid layer whether its scan, and the gated norm after it, run in pieces."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._modes import runs_eagerly
from ...ops.eager import is_plain
from .kinds import Arguments, Scan
from .pieces import norm_in_pieces, piece_count, scan_in_pieces
from .room import overflows

# The kernels take these, which describe the whole sequence, and the scans in plain torch do not.
_KERNELS_ONLY = ("cu_seqlens", "seq_idx", "z")


class _LastScan(threading.local):
    """In how many pieces it ran, until the norm that follows it has asked. 0 if it ran whole."""

    pieces = 0


_last_scan = _LastScan()


@functools.cache
def around_scan(scan: Scan, device_type: str) -> Callable[..., Any]:
    def run_scan(original: Callable[..., Any], *given: Any, **options: Any) -> Any:
        if not runs_eagerly():
            return original(*given, **options)
        _last_scan.pieces = 0
        arguments = _by_name(scan, inspect.signature(original), given, options)
        if arguments is None or not _would_not_fit(scan, arguments, device_type):
            return original(*given, **options)
        result = scan_in_pieces(original, scan, arguments)
        _last_scan.pieces = piece_count(scan, arguments)
        return result

    return run_scan


def around_norm(original: Callable[..., Tensor], norm: nn.Module, *given: Any, **options: Any) -> Tensor:
    if not (runs_eagerly() and _last_scan.pieces):
        return original(norm, *given, **options)
    count, _last_scan.pieces = _last_scan.pieces, 0
    states, gate = (*given, *options.values())
    if gate is None or gate.shape != states.shape:
        return original(norm, *given, **options)
    return norm_in_pieces(original, norm, states, gate, count)


def _by_name(
    scan: Scan, signature: inspect.Signature, given: tuple[Any, ...], options: Arguments
) -> Arguments | None:
    """None for a function with other parameters, or a call with a tensor that we cannot cut."""
    try:
        bound = signature.bind(*given, **options)
    except TypeError:
        return None
    bound.apply_defaults()
    named = {name: value for name, value in bound.arguments.items() if name != "kwargs"}
    if not scan.parameters <= named.keys():
        return None
    if any(isinstance(named[name], Tensor) for name in named.keys() - scan.parameters):
        return None
    if any(options.get(name) is not None for name in _KERNELS_ONLY):
        return None
    return {**options, **named}


def _would_not_fit(scan: Scan, arguments: Arguments, device_type: str) -> bool:
    streams = [arguments[name] for name in scan.streams]
    if not is_plain(device_type, *streams) or streams[0].ndim != 4:
        return False
    tensors = [arguments[name] for name in (*scan.streams, *scan.shared, scan.state)]
    needs_grad = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in tensors)
    return overflows(streams[0], scan.kept_bytes(arguments), needs_grad)
