"""Whether upstream's attention fits on the device. Free memory plays no part, so a run repeats exactly."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._layers import layer_count, running_modules
from ..._modes import unobserved
from ...ops.autocast import autocast, autocast_dtype
from .._native import fuses
from .._tiled import total_memory
from . import reasons
from .call import Call

# Bytes for each score. The math kernel keeps its softmax in float32, and with dropout a mask and the
# dropped copy. While a layer runs it also holds the raw scores, a flag and a copy without NaN.
_KEPT, _KEPT_FOR_DROPOUT, _RUNNING = 4, 5, 13
# Below these shares of the device's memory it is not worth looking for the layers, and for the weights.
_TINY_LAYER, _TINY_NEED = 2**-10, 2**-4
# Scores in a layer, for a run that has asked to save memory.
_WORTH_SAVING = 2**24
# For each attention module, the bytes of its model's weights: a checkpoint runs it again without the model.
_weights = WeakIdKeyDictionary()


def sdpa_overflows(call: Call) -> bool:
    query, key, mask = call.query, call.key, call.attn_mask
    if query.ndim != 4 or key.ndim != 4:
        return False
    scores = query.shape[:3].numel() * key.shape[2]
    kept = scores * (_KEPT + _KEPT_FOR_DROPOUT * bool(call.dropout_p))
    overflows = _overflows(query.device, scores * _RUNNING, kept, call.needs_grad(), call.dropout_p)
    if not (overflows or (scores >= _WORTH_SAVING and reasons.get("liger-loss") == query.device.type)):
        return False
    is_built = mask is None or type(mask) is Tensor
    with unobserved():
        sample = mask if is_built else query.new_ones(1, 1, 1, key.shape[2], dtype=torch.bool)
        q, k, v = map(autocast, call[:3])
        if not fuses(q, k, v, sample, call.dropout_p, call.is_causal, call.enable_gqa):
            return True
    # A fused kernel builds no scores, but each layer keeps a copy of the mask in the queries' dtype.
    copy = 0 if is_built or mask is None else mask.numel() * autocast_dtype(query).itemsize
    return _overflows(query.device, 2 * copy, copy, call.needs_grad(), call.dropout_p)


def eager_overflows(query: Tensor, key: Tensor, options: dict[str, Any]) -> bool:
    scores = query.shape[:3].numel() * key.shape[2]
    # Beside a softcap the softmax is in float32, and the tanh is kept too. Beside sinks it is not.
    kept = scores * (2 * _KEPT if options.get("softcap") else autocast_dtype(query).itemsize)
    needs_grad = torch.is_grad_enabled() and query.requires_grad
    running = kept + 2 * scores * autocast_dtype(query).itemsize
    return _overflows(query.device, running, kept, needs_grad, options.get("dropout", 0))


def _overflows(device: torch.device, running: int, kept: int, needs_grad: bool, dropout_p: float) -> bool:
    """The running layer's bytes, what the others keep for backward, and the weights, against all memory."""
    total = total_memory(device)
    if running < total * _TINY_LAYER:
        return False
    modules, checkpointed = running_modules()
    need = running
    # A reentrant checkpoint runs first without gradients, and both passes must drop the same weights.
    if needs_grad or (dropout_p and checkpointed is not None):
        need += kept * (layer_count(modules[:checkpointed]) - 1)
    if modules and total * _TINY_NEED < need <= total and checkpointed != 0:
        if torch._C._current_graph_task_id() == -1:
            weights = (weight for weight in modules[-1].parameters() if weight.device == device)
            _weights[modules[0]] = sum(weight.nbytes for weight in weights)
        need += _weights.get(modules[0], 0)
    return need > total
