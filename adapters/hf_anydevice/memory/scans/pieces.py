"""Calls a layer's own functions on a piece of the sequence at a time, and keeps only each piece's inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .kinds import Arguments, Scan

# A longer piece needs more room while it runs. With shorter ones, more states are kept between them.
_TOKENS = 256


def piece_count(scan: Scan, arguments: Arguments) -> int:
    return -(-arguments[scan.streams[0]].shape[1] // _piece_length(arguments))


def scan_in_pieces(function: Callable[..., Any], scan: Scan, arguments: Arguments) -> Any:
    """Gives what `function(**arguments)` gives. Each piece starts from the last state of the one before."""

    def run(*tensors: Tensor | None) -> Any:
        piece = dict(zip((scan.state, *scan.streams), tensors, strict=True))
        return function(**{**arguments, **piece, scan.wants_state: True})

    # A cache overwrites its state in place, long before the backward pass.
    state = None if arguments[scan.state] is None else arguments[scan.state].clone()
    streams = [arguments[name].split(_piece_length(arguments), dim=1) for name in scan.streams]
    outputs = []
    for piece in zip(*streams, strict=True):
        output, state = _recomputed(run, state, *piece)
        outputs.append(output)
    output = torch.cat(outputs, dim=1)
    if arguments[scan.wants_state]:
        return output, state
    return (output, None) if scan.always_a_pair else output


def norm_in_pieces(
    forward: Callable[..., Tensor], norm: nn.Module, states: Tensor, gate: Tensor, count: int
) -> Tensor:
    """For a norm over the last dimension, of tensors that are (rows, width) or (batch, tokens, ...)."""
    dim = 0 if states.ndim == 2 else 1
    run = functools.partial(forward, _with_present_weights(norm))
    pieces = zip(states.chunk(count, dim), gate.chunk(count, dim), strict=True)
    return torch.cat([_recomputed(run, *piece) for piece in pieces], dim)


def _piece_length(arguments: Arguments) -> int:
    """Whole chunks, so that the scan cuts the sequence where it would have, and pads only the last piece."""
    return max(1, _TOKENS // arguments["chunk_size"]) * arguments["chunk_size"]


def _recomputed(function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    if not torch.is_grad_enabled():
        return function(*tensors)
    return checkpoint(function, *tensors, use_reentrant=False, preserve_rng_state=False)


def _with_present_weights(module: nn.Module) -> nn.Module:
    """Offloading and `functional_call` put other weights into the module itself before the backward pass."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=dict(module._parameters))
    return twin
