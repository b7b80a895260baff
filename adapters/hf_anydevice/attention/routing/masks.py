"""Describes a long attention mask in a few numbers, so that our kernels need not build it.

The description stays within a model's call, and becomes the real mask as soon as other code uses it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..._modes import is_watched, runs_eagerly
from ...patching import Original, Patcher
from .._tiled import total_memory
from ..packing.scope import running, within
from . import reasons
from .running import current

# Shorter masks are always built. SDPA and eager attention also get those within this share of memory built.
_LONG, _SMALL_MASK = 1024, 2**-8
# These need no values. Anything else, such as a copy or an edit, is done to the real mask.
_QUESTIONS = {"shape", "size", "dim", "ndim", "numel", "dtype", "is_floating_point", "is_nested", "layout"}
_QUESTIONS |= {"device", "get_device", "is_cpu", "is_cuda", "is_mps", "is_meta"}


@dataclasses.dataclass
class Pattern:
    """A query sees `left` keys before it and `right` after it (-1 is all), within its own sample."""

    shape: tuple[int, ...]
    left: int
    right: int
    real_keys: Tensor | None  # false at padding
    lengths: list[int] | None  # of the packed samples
    build: Callable[[], Tensor]
    is_inference: bool = dataclasses.field(default_factory=torch.is_inference_mode_enabled)
    built: Tensor | None = None
    # Code that has had the values may have changed them, so the description no longer counts.
    was_read: bool = False


class DescribedMask(Tensor):
    """Stands for the (B, 1, L, L) mask that upstream would have built. Only aliases share a pattern."""

    pattern: Pattern
    # Its own view of the built mask, since an alias may be given another shape.
    built: Tensor | None = None

    def __new__(cls, pattern: Pattern, dtype: torch.dtype, device: torch.device) -> DescribedMask:
        mask = Tensor._make_wrapper_subclass(cls, pattern.shape, dtype=dtype, device=device)
        mask.pattern = pattern
        return mask

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        mask = arguments[0] if arguments else None
        name = (
            function.__self__.__name__ if function.__name__ in ("__get__", "__set__") else function.__name__
        )
        if isinstance(mask, cls) and not mask.pattern.was_read:
            # Checkpointing detaches a layer's inputs, a device map moves them, and models cut a mask to size.
            if name in _QUESTIONS or (name == "requires_grad" and True not in arguments[1:]):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*arguments, **options or {})
            if name == "detach" or (name == "__getitem__" and _takes_all(arguments[1], mask.shape[3])):
                return cls(mask.pattern, mask.dtype, mask.device)
            if name == "to":
                empty = torch.empty(0, dtype=mask.dtype, device=mask.device)
                if (moved := empty.to(*arguments[1:], **options or {})) is empty:
                    return mask
                if (moved.dtype, moved.device.type) == (mask.dtype, mask.device.type):
                    return cls(dataclasses.replace(mask.pattern, built=None), mask.dtype, moved.device)
        return function(*tree_map_only(cls, _read, arguments), **tree_map_only(cls, _read, options or {}))

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override,unused-ignore]
        return operator(*tree_map_only(cls, _read, arguments), **tree_map_only(cls, _read, options or {}))


def _takes_all(index: Any, length: int) -> bool:
    whole, keys = slice(None), slice(length)
    is_sliced = type(index) is tuple and all(part is ... or type(part) is slice for part in index)
    return is_sliced and index in ((..., keys), (whole, whole, whole, keys))


def _read(mask: DescribedMask) -> Tensor:
    real = as_tensor(mask)
    mask.pattern.was_read = True
    return real


def as_tensor(value: Any) -> Any:
    """The real mask for a described one. The caller must not write to it."""
    if type(value) is not DescribedMask:
        return value
    if value.built is None:
        # Selective checkpointing must not see it built in one pass alone.
        with _disable_current_modes(), torch.inference_mode(value.pattern.is_inference):
            if value.pattern.built is None:
                value.pattern.built = value.pattern.build().to(value.device)
            value.built = value.pattern.built.detach()
    return value.built


def describe(stock: Original, batch: int, queries: Any, length: int, **options: Any) -> Any:
    """Around `sdpa_mask` and `eager_mask`. Older releases give the queries' places, not their count."""
    if not (runs_eagerly() and length >= _LONG and _is_band(batch, queries, length, options)):
        return stock(batch, queries, length, **options)
    device = torch.device(options.get("device") or queries.device)
    is_eager, name = stock.__name__ == "eager_mask", options["config"]._attn_implementation
    lengths, padding, window = running.scope.lengths, options["attention_mask"], options.get("local_size")
    is_large = lengths or batch * length**2 > total_memory(device) * _SMALL_MASK
    is_served = name == ("eager" if is_eager else "sdpa") and reasons.get("attention-masks") == device.type
    models = current.record.models
    is_wanted = (is_served and is_large) or name == "anydevice"
    if not (is_wanted and models) or any(map(is_watched, models[0].modules())):
        return stock(batch, queries, length, **options)

    is_causal = bool(options.get("allow_is_causal_skip"))
    if padding is not None:  # the caller may write to it before the mask is used
        padding = options["attention_mask"] = padding.clone()
    real_keys = None if padding is None or lengths or padding.all() else padding.bool()
    if window is None and real_keys is None and not lengths and not (is_eager and is_causal):
        return stock(batch, queries, length, **options | {"attention_mask": None})  # it needs none
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    build = functools.partial(within, running.scope, stock, batch, queries, length, **options)
    reach = -1 if window is None else window - is_causal
    pattern = Pattern((batch, 1, length, length), reach, 0 if is_causal else reach, real_keys, lengths, build)
    return DescribedMask(pattern, options["dtype"] if is_eager else torch.bool, device)


def _is_band(batch: int, queries: Any, length: int, options: dict[str, Any]) -> bool:
    """Whether the mask holds only padding and a window. Upstream sets `allow_*_skip` for no other pattern."""
    may_skip = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
    padding, config = options.get("attention_mask"), options.get("config")
    return (
        bool(may_skip and config and length == (queries if isinstance(queries, int) else len(queries)))
        and all(type(at := options.get(name, 0)) is int and at == 0 for name in ("q_offset", "kv_offset"))
        and (padding is None or padding.shape == (batch, length))
        and options.get("local_size") in (None, getattr(config, "sliding_window", None))
    )


def describe_masks(masking: Any, patch: Patcher) -> None:
    for name in ("sdpa_mask", "eager_mask"):
        patch.around(masking, name, [masking.AttentionMaskInterface._global_mapping])(describe)
