"""Between padded batches (B, L, ...) and packed tokens (T, ...), as in `flash_attn.bert_padding`."""

from __future__ import annotations

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`."""
    _check_indices(indices, input)
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`."""
    _check_indices(indices, values)
    if len(indices) != len(values):
        raise ValueError(f"indices has {len(indices)} entries for {len(values)} rows")
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Packed tokens back in a (batch, seqlen, ...) tensor, with zeros for padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that either (B, L) mask marks.

    Returns the tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and the
    lengths by `attention_mask` alone.
    """
    used = _read_mask("attention_mask", attention_mask, hidden_states) != 0
    kept = (
        used if unused_mask is None else used | (_read_mask("unused_mask", unused_mask, hidden_states) != 0)
    )
    used_lengths = used.sum(1, dtype=torch.int32).to(hidden_states.device)
    return (*_pack(hidden_states, kept, kept.sum(1)), used_lengths)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """`unpad_input` for rows that hold several samples: each mask row lists their lengths, then zeros."""
    lengths = _read_mask("attention_mask_in_length", attention_mask_in_length, hidden_states).long()
    filled, seqlen = lengths.sum(1, keepdim=True), lengths.shape[1]
    if (lengths < 0).any() or (filled > seqlen).any():
        raise ValueError(f"attention_mask_in_length must list lengths that fit in a row of {seqlen}")
    return _pack(hidden_states, torch.arange(seqlen, device="cpu") < filled, lengths[lengths > 0])


def _read_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    """The mask on the host: the result's size depends on it, and one copy is the shortest wait."""
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must be (batch, length) like hidden_states {tuple(hidden_states.shape)}, "
            f"not {tuple(mask.shape)}"
        )
    return mask.cpu()


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().flatten().to(hidden_states.device)
    cu_seqlens = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(hidden_states.device)
    tokens = hidden_states.flatten(0, 1).index_select(0, indices)
    return tokens, indices, cu_seqlens, max(lengths.tolist(), default=0)


def _check_indices(indices: Tensor, rows: Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    if indices.ndim != 1:
        raise ValueError(f"indices must have one dimension, not shape {tuple(indices.shape)}")
    if indices.device != rows.device:
        raise ValueError(f"indices is on {indices.device}, but the rows are on {rows.device}")
