"""A mask told in a few numbers, and built only if something reads it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ..._layers import is_watched, running_modules
from ..._modes import runs_eagerly
from ...patching import Original, Patcher
from .._tiled import total_memory
from ..packing.scope import running, within
from . import reasons

_aten = torch.ops.aten
_COPIES = (_aten.alias.default, _aten.detach.default, _aten._to_copy.default)
# Shorter masks are always built, and so are those of other calls than ours within this share of memory.
_LONG, _SMALL_MASK = 1024, 2**-8


@dataclasses.dataclass
class Pattern:
    """A query sees `left` keys before it and `right` after, or all for -1: real ones, of its own sample."""

    shape: tuple[int, ...]
    left: int
    right: int
    real_keys: Tensor | None
    lengths: list[int] | None
    build: Callable[[], Tensor]
    # A model that has had the values may have changed them.
    was_read: bool = False


class DescribedMask(Tensor):
    """The (B, 1, L, L) mask that upstream would have built. Any operator but a move gets that mask."""

    pattern: Pattern
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, pattern: Pattern, dtype: torch.dtype, device: torch.device) -> DescribedMask:
        mask = Tensor._make_wrapper_subclass(cls, pattern.shape, dtype=dtype, device=device)
        mask.pattern = pattern
        return mask

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override,unused-ignore]
        mask, options = arguments[0], options or {}
        is_copy = operator in _COPIES and options.get("dtype") in (None, mask.dtype)
        if is_copy or (operator is _aten.slice.Tensor and arguments[1:] == (3, 0, mask.shape[3])):
            return cls(mask.pattern, mask.dtype, options.get("device") or mask.device)

        def read(mask: DescribedMask) -> Tensor:
            mask.pattern.was_read = True
            return as_tensor(mask)

        arguments, options = tree_map_only(cls, read, (arguments, options))
        return operator(*arguments, **options)


def as_tensor(value: Any) -> Any:
    if type(value) is not DescribedMask:
        return value
    with _disable_current_modes():  # selective checkpointing must not see it built in one pass alone
        return value.pattern.build().to(value.device)


def describe(stock: Original, batch: int, queries: Any, length: int, **options: Any) -> Any:
    """Around `sdpa_mask` and `eager_mask`. Older releases give the queries' places, not their count."""
    if not runs_eagerly() or length < _LONG or not _is_band(batch, queries, length, options):
        return stock(batch, queries, length, **options)
    device = torch.device(options.get("device") or queries.device)
    is_eager, name = stock.__name__ == "eager_mask", options["config"]._attn_implementation
    lengths, padding, window = running.scope.lengths, options["attention_mask"], options.get("local_size")
    is_large = lengths or batch * length**2 > total_memory(device) * _SMALL_MASK
    is_served = name == ("eager" if is_eager else "sdpa") and reasons.get("attention-masks") == device.type
    parts = (part for model in running_modules()[0][-1:] for part in model.modules())
    if not ((is_served and is_large) or name == "anydevice") or any(map(is_watched, parts)):
        return stock(batch, queries, length, **options)

    is_causal = bool(options.get("allow_is_causal_skip"))
    real_keys = None if padding is None or lengths or padding.all() else padding.bool()
    if window is None and real_keys is None and not lengths and not (is_eager and is_causal):
        return stock(batch, queries, length, **options | {"attention_mask": None})  # it needs none
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    build = functools.cache(
        functools.partial(within, running.scope, stock, batch, queries, length, **options)
    )
    reach = -1 if window is None else window - is_causal
    pattern = Pattern((batch, 1, length, length), reach, 0 if is_causal else reach, real_keys, lengths, build)
    return DescribedMask(pattern, options["dtype"] if is_eager else torch.bool, device)


def _is_band(batch: int, queries: Any, length: int, options: dict[str, Any]) -> bool:
    """Upstream allows a skip only for a mask that has no pattern but padding, and a window or chunks."""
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
