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

from ..._modes import is_traced, is_transformed
from ...attention._tiled import total_memory
from ...patching import Original
from ..packing._scope import running, within
from ._room import is_watched, running_modules
from ._switches import is_on

_aten = torch.ops.aten
# Shorter masks are always built, and so are those of other calls than ours within this share of memory.
_LONG, _SMALL_MASK = 1024, 2**-8


@dataclasses.dataclass
class Pattern:
    """A query sees `left` keys before it and `right` after, or all for -1: real ones, of its own sample."""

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
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(
        pattern: Pattern, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> DescribedMask:
        mask = Tensor._make_wrapper_subclass(DescribedMask, shape, dtype=dtype, device=device)
        mask.pattern = pattern
        return mask

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        mask, options = arguments[0], options or {}
        if operator is _aten.slice.Tensor:
            keeps_values = (
                len(range(mask.shape[arguments[1]])[slice(*arguments[2:])]) == mask.shape[arguments[1]]
            )
        else:
            is_copy = operator in (_aten.detach.default, _aten.alias.default, _aten._to_copy.default)
            keeps_values = is_copy and options.get("dtype") in (None, mask.dtype)
        if keeps_values:
            return cls.of(mask.pattern, mask.shape, mask.dtype, options.get("device") or mask.device)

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
    config, is_additive = options.get("config"), stock.__name__ == "eager_mask"
    implementation = getattr(config, "_attn_implementation", None)
    # Upstream allows these skips only for a mask that has no pattern but a window and padding.
    is_causal, window = options.get("allow_is_causal_skip"), options.get("local_size")
    is_plain = is_causal or options.get("allow_is_bidirectional_skip")
    if is_traced() or is_transformed() or length < _LONG or not is_plain:
        return stock(batch, queries, length, **options)
    count, device = (
        (queries, options["device"]) if isinstance(queries, int) else (len(queries), queries.device)
    )
    device, lengths, padding = torch.device(device), running.scope.lengths, options["attention_mask"]
    offsets = [options.get(name, 0) for name in ("q_offset", "kv_offset")]
    is_large = bool(lengths) or batch * length**2 > total_memory(device) * _SMALL_MASK
    is_served = implementation == ("eager" if is_additive else "sdpa") and is_on("attention-masks", device)
    if not (
        ((is_served and is_large) or implementation == "anydevice")
        and count == length
        and all(type(offset) is int and offset == 0 for offset in offsets)
        and (padding is None or padding.shape == (batch, length))
        and window in (None, getattr(config, "sliding_window", None))
        and not any(is_watched(part) for model in running_modules()[0][-1:] for part in model.modules())
    ):
        return stock(batch, queries, length, **options)

    real_keys = None if padding is None or lengths or padding.all() else padding.bool()
    if window is None and real_keys is None and not lengths and not (is_additive and is_causal):
        return stock(batch, queries, length, **options | {"attention_mask": None})  # it needs none
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    build = functools.partial(within, running.scope, stock, batch, queries, length, **options)
    reach = -1 if window is None else window - bool(is_causal)
    pattern = Pattern(reach, 0 if is_causal else reach, real_keys, lengths, functools.cache(build))
    return DescribedMask.of(
        pattern, (batch, 1, length, length), options["dtype"] if is_additive else torch.bool, device
    )


def describe_masks(masking: Any, patch: Any) -> None:
    for name in ("sdpa_mask", "eager_mask"):
        patch.around(masking, name, [masking.AttentionMaskInterface._global_mapping])(describe)
