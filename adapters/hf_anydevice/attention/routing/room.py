"""Estimates whether upstream's attention fits on the device.

Free memory plays no part, so a run repeats exactly.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from ... import backends
from ..._modes import unobserved
from ...ops.autocast import autocast, autocast_dtype
from .._native import fuses
from .._tiled import total_memory
from .call import Call
from .running import current

# Bytes for each score. The math kernel keeps its softmax in float32, and with dropout a mask and the
# dropped copy. While a layer runs it also holds the raw scores, a flag and a copy without NaN.
_KEPT, _KEPT_FOR_DROPOUT, _RUNNING = 4, 5, 13
# A layer that needs less than this share of the device's memory is left to upstream without more thought.
_TINY_LAYER = 2**-10
# With `use_liger_kernel=True`, we take a call that has this many scores even if it fits.
_WORTH_SAVING = 2**24


def sdpa_overflows(call: Call) -> bool:
    query, key, mask = call.query, call.key, call.attn_mask
    if query.ndim < 2 or key.ndim < 2:
        return False
    scores = max(query.shape[:-2].numel(), key.shape[:-2].numel()) * query.shape[-2] * key.shape[-2]
    if scores < _WORTH_SAVING and scores * _RUNNING < total_memory(query.device) * _TINY_LAYER:
        return False
    kept = scores * (_KEPT + _KEPT_FOR_DROPOUT * bool(call.dropout_p))
    is_training = call.needs_grad() or current.record.is_in_checkpoint
    is_worth_saving = current.record.saves_memory and is_training and scores >= _WORTH_SAVING
    if not (
        is_worth_saving
        or _outgrows_one_tensor(query.device, scores, _KEPT)
        or _overflows(query.device, scores * _RUNNING, kept, call.needs_grad(), call.dropout_p)
    ):
        return False
    is_built = mask is None or type(mask) is Tensor
    with unobserved():
        sample = mask if is_built else query.new_ones(1, 1, 1, key.shape[-2], dtype=torch.bool)
        q, k, v = map(autocast, call[:3])
        if not fuses(q, k, v, sample, call.dropout_p, call.is_causal, call.enable_gqa):
            return True
    # A fused kernel builds no scores, but each layer keeps a copy of the mask in the queries' dtype.
    copy = 0 if is_built or mask is None else mask.numel() * autocast_dtype(query).itemsize
    return _overflows(query.device, 2 * copy, copy, call.needs_grad(), call.dropout_p)


def eager_overflows(query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    scores = query.shape[:3].numel() * key.shape[2]
    # Beside a softcap the softmax is in float32, and the tanh is kept too. Beside sinks it is not.
    width = _KEPT if options.get("softcap") else autocast_dtype(query).itemsize
    kept = scores * width * (2 if options.get("softcap") else 1)
    needs_grad = torch.is_grad_enabled() and query.requires_grad
    running = kept + 2 * scores * autocast_dtype(query).itemsize
    if running < total_memory(query.device) * _TINY_LAYER:
        return False
    dropout_p = options.get("dropout", 0)
    return _outgrows_one_tensor(query.device, scores, width) or _overflows(
        query.device, running, kept, needs_grad, dropout_p
    )


def flex_overflows(query: Tensor, key: Tensor) -> bool:
    """Uncompiled, torch's flex attention builds all the scores, and keeps none for the backward pass."""
    scores = query.shape[:3].numel() * key.shape[2]
    return scores * _RUNNING > total_memory(query.device) or _outgrows_one_tensor(query.device, scores, _KEPT)


def _outgrows_one_tensor(device: torch.device, values: int, bytes_each: int) -> bool:
    backend = backends.for_device(device)
    return backend is not None and not backend.fits_one_tensor(values, values * bytes_each)


def _overflows(device: torch.device, running: int, kept: int, needs_grad: bool, dropout_p: float) -> bool:
    """Adds the running layer's bytes, what the other layers keep for backward, and the weights."""
    total, record = total_memory(device), current.record
    if running < total * _TINY_LAYER:
        return False
    # Another library's checkpoint first runs without gradients, and later recomputes outside the model.
    # Both passes must choose the same kernel, or they would drop different weights.
    may_be_recomputed_alone = dropout_p and not needs_grad and not record.is_in_checkpoint
    if not record.models or may_be_recomputed_alone:
        return running > total
    layers = _depth(record.models[-1]) if record.keeps_every_layer and (needs_grad or dropout_p) else 1
    room_for_weights = total - running - kept * (layers - 1)
    if device not in record.weight_bytes and _holds_at_most(device, room_for_weights):
        return False  # the weights are part of that, so a walk over the whole model would say the same
    return record.weights_on(device) > room_for_weights


def _holds_at_most(device: torch.device, limit: int) -> bool:
    """False where that is not known. A backend gives the figure of its current card only."""
    backend = None if torch.compiler.is_compiling() else backends.for_device(device)
    allocated = backend.allocated_memory() if backend and backend.card_count() == 1 else None
    return allocated is not None and allocated <= limit


def _depth(module: Module) -> int:
    """The length of the longest list of layers. Lists within a layer, such as its experts, do not count."""
    if isinstance(module, ModuleList | Sequential):
        return len(module) if any(layer._modules for layer in module.children()) else 1
    return max([1, *map(_depth, module.children())])
