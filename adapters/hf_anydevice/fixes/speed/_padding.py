"""What the host knows of each padding mask on the device, so that it need not ask again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._modes import is_ordinary, runs_eagerly
from ...patching import Original

_NAMES = ("attention_mask", "decoder_attention_mask")


@dataclass
class Padding:
    """Shared by a mask, its boolean copy, and the masks that generation makes by adding ones to it."""

    is_absent: bool | None = None


# For each mask: its padding, and its version, which shows whether it has been written to since.
_known = WeakIdKeyDictionary()
# The same for the mask that a model has just been given. Only generation may rely on it, for the next token.
_last_seen = WeakIdKeyDictionary()


def of(mask: Any, table: Any = _known) -> Padding | None:
    if not (is_ordinary(mask) and runs_eagerly()) or mask not in table:
        return None
    padding, version = table[mask]
    return padding if version == _version(mask) else None


def share(padding: Padding | None, mask: Any, table: Any = _known) -> None:
    if padding is not None and is_ordinary(mask) and mask.ndim == 2 and not mask.is_cpu:
        table[mask] = padding, _version(mask)


def _version(mask: Tensor) -> int | None:
    return None if mask.is_inference() else mask._version


def moving(original: Original, batch: Any, *arguments: Any, **options: Any) -> Any:
    """Around a move of a batch: the last moment at which a look at its mask is free."""
    if not isinstance(batch, Mapping) or not runs_eagerly() or torch.is_inference_mode_enabled():
        return original(batch, *arguments, **options)
    masks = {name: batch[name] for name in _NAMES if is_ordinary(batch.get(name)) and batch[name].is_cpu}
    moved = original(batch, *arguments, **options)
    for name, mask in masks.items():
        if isinstance(moved, Mapping) and mask.ndim == 2 and not mask.is_floating_point():
            # In NumPy, so that no mode of the user's sees it.
            values = mask.numpy()
            if ((values == 0) | (values == 1)).all():
                share(Padding(bool(values.all())), moved.get(name))
    return moved


def extending(original: Original, model: Any, outputs: Any, inputs: Any, *more: Any, **options: Any) -> Any:
    """Around generation's step from one token's inputs to the next's."""
    before = {name: inputs[name] for name in _NAMES if is_ordinary(inputs.get(name))}
    updated = original(model, outputs, inputs, *more, **options)
    for name, mask in before.items() if runs_eagerly() else ():
        share(of(mask) or of(mask, _last_seen) or Padding(), updated.get(name))
    return updated


def preprocessing(
    original: Original, config: Any, embeddings: Any, mask: Any, *more: Any, **options: Any
) -> Any:
    prepared = original(config, embeddings, mask, *more, **options)
    if runs_eagerly() and is_ordinary(mask):
        padding = of(mask) or Padding()
        share(padding, mask, _last_seen)
        if prepared[1] is not mask:  # a boolean mask is handed on as it is
            share(padding, prepared[1])
    return prepared


def skipping_causal(
    original: Original, mask: Any, queries: int, keys: int, *more: Any, **options: Any
) -> Any:
    if queries not in (1, keys):
        return original(mask, queries, keys, *more, **options)
    return _may_skip(lambda mask: original(mask, queries, keys, *more, **options), mask, keys)


def skipping_bidirectional(original: Original, mask: Any, keys: int, *more: Any, **options: Any) -> Any:
    return _may_skip(lambda mask: original(mask, keys, *more, **options), mask, keys)


def _may_skip(ask: Original, mask: Any, keys: int) -> Any:
    if (padding := of(mask)) is None or mask.shape[-1] != keys:
        return ask(mask)
    if not ask(None):  # for a reason other than padding
        return False
    if padding.is_absent is None:
        padding.is_absent = bool(ask(mask))
    return padding.is_absent


def for_recurrence(original: Original, *arguments: Any, **options: Any) -> Any:
    mask: Any = options.get("attention_mask")
    padding = of(mask)
    if padding is None or padding.is_absent is None or arguments:
        return original(*arguments, **options)
    if mask.shape != options["inputs_embeds"].shape[:2] or mask.shape[1] == 1:
        return original(**options)
    return None if padding.is_absent else mask.contiguous()
