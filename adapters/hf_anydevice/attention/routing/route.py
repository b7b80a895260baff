"""The wrappers round SDPA and eager attention, and the choice of a kernel for each call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._modes import is_watched, runs_eagerly
from ...patching import Original
from . import kernels, reasons, room
from .call import Call, kind_of, read_layer, read_sdpa
from .masks import DescribedMask, as_tensor
from .running import current
from .switches import with_math_kernel


def choose(call: Call) -> Callable[[Call], Tensor] | None:
    """The kernel that runs a call of SDPA. None leaves the call to torch's."""
    if not runs_eagerly():
        return None
    is_packed = isinstance(call.attn_mask, DescribedMask) and call.attn_mask.pattern.lengths is not None
    may_overflow = reasons.get("sdpa-memory") == call.query.device.type
    if not (is_packed or (may_overflow and room.sdpa_overflows(call))):
        return None
    if call.suits_own_kernels():
        return kernels.fastest if is_packed else kernels.tiled
    folded = call.in_four_dimensions()
    return kernels.folded if folded is not None and folded.suits_own_kernels() else None


def sdpa(stock: Original, *arguments: Any, **options: Any) -> Any:
    """Around `torch.nn.functional.scaled_dot_product_attention`."""
    # A mode, such as that of `torch.set_default_device`, gets the call first and then sends it here again.
    if torch._C._is_torch_function_mode_enabled():
        return stock(*arguments, **options)
    is_in_model = not torch.compiler.is_dynamo_compiling() and current.record.models
    kind = kind_of(arguments, options) if is_in_model else None
    try:
        if (kind and kind in current.record.left_alone) or (call := read_sdpa(arguments, options)) is None:
            return stock(*arguments, **options)
        if kernel := choose(call):
            return kernel(call)
        if kind:
            current.record.left_alone.add(kind)
        if type(call.attn_mask) is not DescribedMask:
            return stock(*arguments, **options)
        return stock(*map(as_tensor, arguments), **{name: as_tensor(part) for name, part in options.items()})
    except RuntimeError:
        again = functools.partial(sdpa, stock, *arguments, **options)
        if (result := with_math_kernel(again, arguments[0] if arguments else options.get("query"))) is None:
            raise
        return result


def anydevice(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """What transformers calls for `attn_implementation="anydevice"`."""
    call = read_layer(layer, query, key, value, attention_mask, **options)
    has_head_mask = options.get("head_mask") is not None
    if not (has_head_mask or options.get("position_bias") is not None or _is_learned(attention_mask)):
        return kernels.own(call), None
    if call.softcap or call.sinks is not None or has_head_mask:
        raise ValueError(
            f"{type(layer).__name__} has a head mask, or a learned bias beside a softcap or sinks, "
            'which the tiled kernel does not take. Load the model with attn_implementation="eager".'
        )
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)


def capped_sdpa(stock: Original, layer: Any, query: Tensor, *rest: Any, **options: Any) -> Any:
    """Around transformers' sdpa, which would drop a softcap."""
    is_ours = options.get("softcap") and reasons.get("sdpa-softcap") == query.device.type
    return (anydevice if is_ours else stock)(layer, query, *rest, **options)


def eager(stock: Original, layer: Any, query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Any:
    """Around a model's eager attention. Ours gives no weights, so it runs only if nobody reads them."""
    may_overflow = reasons.get("eager-attention-memory") == query.device.type and runs_eagerly()
    if may_overflow and room.eager_overflows(query, key, options) and not _wants_weights(layer, options):
        value, mask, *more = rest
        given = options | dict(zip(list(inspect.signature(stock).parameters)[5:], more, strict=False))
        if not _is_learned(mask):  # eager attention hides only what the mask hides
            call = read_layer(layer, query, key, value, mask, **given | {"is_causal": False})
            return kernels.own(call, only_tiled=True), None
    return stock(layer, query, key, *rest, **options)


def _is_learned(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.requires_grad


def _wants_weights(layer: Any, options: dict[str, Any]) -> bool:
    return options.get("output_attentions") or layer.config.output_attentions or is_watched(layer)
