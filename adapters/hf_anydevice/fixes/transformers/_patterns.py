"""A mask told in a few numbers, for lengths at which the mask itself would not fit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from transformers.masking_utils import find_packed_sequence_indices

from ...attention._sdpa import is_long
from ...patching import Original, Patcher
from ._packed_calls import running
from ._packed_inputs import caches_of

# Given the attention implementation's name and the device.
Wanted = Callable[[str, torch.device], bool]
# Each of transformers' mask builders: whether it is causal, and whether it has a window.
BUILDERS = {
    "create_causal_mask": (True, False),
    "create_sliding_window_causal_mask": (True, True),
    "create_bidirectional_mask": (False, False),
    "create_bidirectional_sliding_window_mask": (False, True),
}
_UNDERSTOOD = {
    *("config", "inputs_embeds", "input_embeds", "attention_mask", "position_ids"),
    *("cache", "past_key_values", "cache_position"),
}


class Pattern:
    """Stands where a (B, 1, L, L) mask would. Code that treats it as a tensor gets that mask."""

    def __init__(
        self,
        band: tuple[int, int],
        real_keys: Tensor | None,
        numbers: Tensor | None,
        lengths: list[int] | None,
        like: Tensor,
        is_additive: bool,
    ) -> None:
        self.batch, self.length, self.band = *like.shape[:2], band
        self.real_keys, self.numbers, self.lengths = real_keys, numbers, lengths
        self.device, self.dtype = like.device, like.dtype if is_additive else torch.bool
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        if self._dense is not None:
            return self._dense
        visible = torch.ones(1, 1, self.length, self.length, dtype=torch.bool, device=self.device)
        left, right = self.band
        visible = visible.triu(-left) if left >= 0 else visible
        visible = visible.tril(right) if right >= 0 else visible
        if self.real_keys is not None:
            visible = visible & self.real_keys[:, None, None]
        if self.numbers is not None:
            visible = visible & (self.numbers[:, None, :, None] == self.numbers[:, None, None])
        if self.dtype != torch.bool:
            visible = torch.zeros_like(visible, dtype=self.dtype).masked_fill(
                ~visible, torch.finfo(self.dtype).min
            )
        mask = visible.expand(self.batch, -1, -1, -1)
        if not torch.compiler.is_compiling():
            self._dense = mask
        return mask

    def to(self, *arguments: Any, **options: Any) -> Any:
        """accelerate sends every argument to the layer's device, which attention does for this one."""
        is_move = len(arguments) == 1 and isinstance(arguments[0], torch.device | str | int)
        return self if is_move and "dtype" not in options else self.dense().to(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense()[index]

    def __invert__(self) -> Tensor:
        return ~self.dense()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        arguments, options = tree_map(as_tensor, (arguments, options or {}))
        return function(*arguments, **options)


def as_tensor(mask: Any) -> Any:
    return mask.dense() if isinstance(mask, Pattern) else mask


def describe_masks(module: Any, patch: Patcher, wanted: Wanted) -> None:
    """Make this model's long masks `Pattern`s. Only its own names are rebound, and no other model's."""
    for name in BUILDERS.keys() & vars(module).keys():
        patch.set(module, name, _describing(getattr(module, name), *BUILDERS[name], wanted))


def _describing(original: Original, is_causal: bool, has_window: bool, wanted: Wanted) -> Original:
    @functools.wraps(original)
    def build(*arguments: Any, **options: Any) -> Any:
        pattern = None
        if not (arguments or torch.compiler.is_compiling() or torch.jit.is_tracing()):
            given = {key: value for key, value in options.items() if value is not None}
            pattern = _describe(given, is_causal, has_window, wanted)
        return original(*arguments, **options) if pattern is None else pattern

    return build


def _describe(given: dict[str, Any], is_causal: bool, has_window: bool, wanted: Wanted) -> Pattern | None:
    config, mask = given["config"], given.get("attention_mask")
    embeds = given.get("inputs_embeds", given.get("input_embeds"))
    implementation = config._attn_implementation
    if (
        type(embeds) is not Tensor
        or not wanted(implementation, embeds.device)
        or not given.keys() <= _UNDERSTOOD
    ):
        return None
    batch, length = embeds.shape[:2]
    if not is_long(length, length, batch * config.num_attention_heads, embeds.device):
        return None
    if is_causal and not getattr(config, "is_causal", True):
        return None
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (batch, length)):
        return None
    if any(type(cache).__name__ != "DynamicCache" or cache.get_seq_length() for cache in caches_of(given)):
        return None

    reach = -1
    if has_window:
        if getattr(config, "sliding_window", None) is None:
            return None
        reach = config.sliding_window - 1 if is_causal else config.sliding_window
        reach = -1 if reach >= length - 1 else reach
    numbers, lengths = running.scope.numbers, running.scope.lengths
    if numbers is None and mask is None and "position_ids" in given and not caches_of(given):
        numbers = find_packed_sequence_indices(given["position_ids"].expand(batch, -1))
    if numbers is not None and lengths is None:
        lengths = [
            count for row in numbers.cpu() for count in row.unique_consecutive(return_counts=True)[1].tolist()
        ]
    if lengths is not None and len(lengths) == batch:
        numbers = lengths = None
    real_keys = None if mask is None or mask.all() else mask.to(embeds.device, torch.bool)
    if implementation != "eager" and reach < 0 and numbers is None and real_keys is None:
        return None  # transformers builds no mask for this
    band = (reach, 0 if is_causal else reach)
    return Pattern(band, real_keys, numbers, lengths, embeds, is_additive=implementation == "eager")
