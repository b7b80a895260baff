"""Sequences of many lengths, sorted into a few padded batches.

One kernel call a sequence would spend its time in dispatch, and one batch for all in padding. Padding
repeats a token of the same sequence, so neither a neighbour's NaN nor unwritten cache memory can get in.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ._problem import Options

# Padding may add this share to a bucket's scores, or as many scores as another call would cost anyway.
_PADDING_SHARE = 0.25
_SCORES_PER_CPU_CALL = 2**15
_SCORES_PER_DEVICE_CALL = 2**21
# Copying a key and its value costs about as much as this many scores.
_SCORES_PER_COPIED_KEY = 16


class Bucket(NamedTuple):
    sequences: list[int]
    query_counts: list[int]
    key_counts: list[int]
    # Padding in front keeps every sequence aligned bottom right, but its keys need a mask. Padding
    # behind needs none when no query sees ahead and all sequences have the same offset.
    pads_in_front: bool

    def query_places(self) -> tuple[Tensor, Tensor]:
        return self._places(self.query_counts)

    def key_places(self) -> tuple[Tensor, Tensor]:
        return self._places(self.key_counts)

    def key_mask(self, device: torch.device) -> Tensor | None:
        if self.pads_in_front and min(self.key_counts) < max(self.key_counts):
            return self.key_places()[1].to(device)
        return None

    def options(self, options: Options) -> Options:
        """The call's options, narrowed to these sequences."""
        if options.slopes is None or len(options.slopes) == 1:
            return options
        chosen = torch.tensor(self.sequences, device=options.slopes.device)
        return options._replace(slopes=options.slopes.index_select(0, chosen))

    def _places(self, counts: list[int]) -> tuple[Tensor, Tensor]:
        """For each slot of the padded batch: the place of its token in its sequence, and if it is real."""
        lengths = torch.tensor(counts, device="cpu")[:, None]
        places = torch.arange(max(counts), device="cpu").expand(len(counts), -1)
        if self.pads_in_front:
            places = places - (max(counts) - lengths)
        return places.clamp_min(0).minimum(lengths - 1), (places >= 0) & (places < lengths)


def make_buckets(
    query_counts: Sequence[int], key_counts: Sequence[int], options: Options, q: Tensor
) -> list[Bucket]:
    """Buckets for the sequences that have queries."""
    allowance = (_SCORES_PER_CPU_CALL if q.is_cpu else _SCORES_PER_DEVICE_CALL) // q.shape[-2]
    asking = [index for index, count in enumerate(query_counts) if count]
    asking.sort(key=lambda index: (key_counts[index], query_counts[index]), reverse=True)

    groups: list[list[int]] = []
    useful = most_queries = most_keys = 0
    for index in asking:
        queries, keys = query_counts[index], key_counts[index]
        useful += _cost(queries, keys)
        most_queries = max(most_queries, queries)
        # A sequence without keys has none to pad with.
        if groups and (keys > 0 or most_keys == 0):
            padded = (len(groups[-1]) + 1) * _cost(most_queries, most_keys)
            if padded <= useful * (1 + _PADDING_SHARE) + allowance:
                groups[-1].append(index)
                continue
        groups.append([index])
        useful, most_queries, most_keys = _cost(queries, keys), queries, keys

    buckets = []
    for group in sorted(map(sorted, groups)):
        offsets = {key_counts[index] - query_counts[index] for index in group}
        in_front = options.right != 0 or len(offsets) > 1
        buckets.append(
            Bucket(group, [query_counts[i] for i in group], [key_counts[i] for i in group], in_front)
        )
    return buckets


def _cost(queries: int, keys: int) -> int:
    return queries * keys + _SCORES_PER_COPIED_KEY * (queries + keys)
