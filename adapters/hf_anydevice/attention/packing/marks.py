"""Finds where samples start in a batch, from whichever arguments mark them."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._modes import as_list, has_values, on_host, without_autograd
from .._checks import read_lengths

# Position ids can mark samples too, but these have no other use.
BOUNDARY_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "mems", "state", "past_buckets_states")


class Marks(NamedTuple):
    tokens: Tensor  # ids (B, L) or embeddings (B, L, hidden)
    position_ids: Tensor | None
    attention_mask: Tensor | None
    cu_seq_lens: Tensor | None
    seq_idx: Tensor | None


class Packing(NamedTuple):
    """The batch, row after row, as spans. Padding between or beside samples makes spans of its own."""

    shape: tuple[int, int]
    lengths: list[int]
    # (B, L) on the host: masked tokens within a sample, if there are any.
    holes: Tensor | None
    # By `cu_seq_lens_q` or `seq_idx`, and not by positions alone.
    is_stated: bool
    position_ids: Tensor | None = None

    def starts(self) -> list[int]:
        return [0, *accumulate(self.lengths)][:-1]

    def numbers(self) -> Tensor:
        """(B, L) on the host: the span of each token."""
        return torch.repeat_interleave(torch.tensor(self.lengths, device="cpu")).view(self.shape)

    def places(self) -> Tensor:
        """(B, L) on the host: each token's place in its span."""
        firsts = torch.tensor(self.starts(), device="cpu")[self.numbers()]
        return torch.arange(firsts.numel(), device="cpu").view(self.shape) - firsts


def tokens_of(arguments: Mapping[str, Any]) -> Tensor | None:
    for name, rank in (("input_ids", 2), ("inputs_embeds", 3)):
        tokens = arguments.get(name)
        if isinstance(tokens, Tensor) and tokens.ndim == rank:
            return tokens
    return None


def caches_of(arguments: Mapping[str, Any]) -> list[Any]:
    return [arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None]


def read_marks(arguments: Mapping[str, Any], uses_flash: bool) -> Marks | None:
    """Gives None if the call cannot be packed, whatever its values. Reads nothing from the device."""
    tokens = tokens_of(arguments)
    if tokens is None or tokens.shape[0] == 0 or tokens.shape[1] < 2:
        return None
    mask, bounds = arguments.get("attention_mask"), arguments.get("cu_seq_lens_q")
    # Whoever builds a full mask has said who sees whom, and a longer one covers a cache.
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]):
        return None
    positions, numbers = (per_token(arguments.get(name), tokens) for name in ("position_ids", "seq_idx"))
    # Beside a mask, upstream's SDPA and eager attention take positions that restart for one sample's.
    if mask is not None and not uses_flash:
        positions = None
    if positions is None and numbers is None and bounds is None:
        return None
    if not all(_is_empty(cache) for cache in caches_of(arguments)):
        return None
    return Marks(tokens, positions, mask, bounds, numbers)


def find_packing(marks: Marks) -> Packing | None:
    """Gives None unless some row holds several samples. Reads the marks, which waits for the device."""
    rows, width = marks.tokens.shape[:2]
    if not all(has_values(mark) for mark in marks if isinstance(mark, Tensor)):
        return None

    def flat(mark: Tensor | None) -> Any:
        """In NumPy, so that no mode or profiler of torch's sees the arithmetic. An absent mark counts up."""
        values = np.arange(1, width + 1) if mark is None else np.array(as_list(mark))
        return np.broadcast_to(values, (rows, width)).ravel()

    positions = flat(marks.position_ids)
    is_stated = marks.seq_idx is not None or marks.cu_seq_lens is not None
    if not is_stated and (np.diff(positions.reshape(rows, width)) > 0).all():
        return None  # and the mask need not be read
    real = flat(marks.attention_mask) != 0
    kept = np.flatnonzero(real)
    # Whether each real token but the first starts a sample.
    starts = starts_row = np.diff(kept // width) != 0
    # Beside a mask, one position for all tokens only switches positions off, as Decision Transformer does.
    if len(kept) and (marks.attention_mask is None or np.ptp(positions[kept])):
        # Not any step other than 1: some methods skip positions, or give an image's tokens the same one.
        starts = starts | (np.diff(positions[kept]) < 0) | (positions[kept[1:]] == positions[kept].min())
    if marks.seq_idx is not None:
        starts = starts | (np.diff(flat(marks.seq_idx)[kept]) != 0)
    if marks.cu_seq_lens is not None:
        starts = starts | (np.diff(_numbers_by_bounds(marks, kept, rows * width)) != 0)
    if np.array_equal(starts, starts_row):
        return None

    firsts = [int(kept[0]), *kept[1:][starts].tolist()]
    stops = [*(kept[:-1][starts] + 1).tolist(), int(kept[-1]) + 1]
    cuts = sorted({*firsts, *stops, *range(0, rows * width + 1, width)})
    holes = np.zeros_like(real)
    for first, stop in zip(firsts, stops, strict=True):
        holes[first:stop] = ~real[first:stop]
    lengths = [stop - first for first, stop in pairwise(cuts)]
    masked = torch.from_numpy(holes).view(rows, width) if holes.any() else None
    return Packing((rows, width), lengths, masked, is_stated)


def _numbers_by_bounds(marks: Marks, kept: Any, count: int) -> Any:
    bounds = on_host(torch.as_tensor(marks.cu_seq_lens).flatten())
    lengths = read_lengths("cu_seq_lens_q", bounds, None, marks.tokens)
    numbers = np.repeat(np.arange(len(lengths)), lengths)
    if len(numbers) == len(kept):  # the bounds count real tokens alone
        return numbers
    if len(numbers) > count or (len(kept) and len(numbers) <= kept[-1]):
        raise ValueError(f"cu_seq_lens_q ends at {len(numbers)}, but the batch has {count} tokens")
    return numbers[kept]


def per_token(given: Any, tokens: Tensor) -> Tensor | None:
    if not isinstance(given, Tensor) or given.ndim not in (1, 2) or given.shape[-1] != tokens.shape[1]:
        return None
    return given if given.ndim == 1 or given.shape[0] == 1 or given.shape[0] == tokens.shape[0] else None


def _is_empty(cache: Any) -> bool:
    if isinstance(cache, tuple | list):
        return not any(layer is not None for layer in cache)
    if not hasattr(cache, "get_seq_length"):
        return False
    try:
        length = cache.get_seq_length()
    except ValueError:  # it holds only recurrent state
        return False
    # A static cache counts on the device, and a compiled graph cannot ask.
    return not (isinstance(length, Tensor) and torch.compiler.is_compiling()) and bool(length == 0)


def _sample_numbers(
    tokens: Tensor,
    position_ids: Tensor | None,
    attention_mask: Tensor | None,
    cu_seq_lens: Tensor | None,
    seq_idx: Tensor | None,
    refusal: str,
) -> Tensor:
    packing = find_packing(Marks(tokens, position_ids, attention_mask, cu_seq_lens, seq_idx))
    if packing is None:
        return _no_samples(tokens)
    if refusal:
        raise ValueError(refusal)
    return torch.stack((packing.numbers(), packing.places())).to(tokens.device)


def _no_samples(tokens: Tensor, *_: object) -> Tensor:
    places = torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[0], -1)
    return torch.stack((torch.zeros_like(places), places))


# For compiled graphs, which cannot branch on values: (2, B, L), each token's span and its place in it.
torch.library.define(
    "hf_anydevice::sample_numbers",
    "(Tensor tokens, Tensor? position_ids, Tensor? attention_mask, Tensor? cu_seq_lens, Tensor? seq_idx, "
    "str refusal) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
torch.library.impl("hf_anydevice::sample_numbers", "default", _sample_numbers)
torch.library.register_fake("hf_anydevice::sample_numbers", _no_samples)
without_autograd("sample_numbers")
