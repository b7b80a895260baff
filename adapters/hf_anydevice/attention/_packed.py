"""Attention over packed sequences: gather them into buckets, attend, and put the rows back."""

from __future__ import annotations

from itertools import accumulate

import torch
from torch import Tensor

from ._buckets import Bucket, make_buckets
from ._cache_layout import CacheLayout
from ._dispatch import attend
from ._problem import Options, Result


class _Arrangement:
    """The way from packed tokens to the buckets' padded slots, and back."""

    def __init__(self, counts: list[int], buckets: list[Bucket], of_keys: bool, device: torch.device) -> None:
        lengths = [bucket.key_counts if of_keys else bucket.query_counts for bucket in buckets]
        self._shapes = [(len(group), max(group)) for group in lengths]
        self._tokens: Tensor | None = None
        self._slots: Tensor | None = None
        order = [index for bucket in buckets for index in bucket.sequences]
        unpadded = all(min(group) == max(group) for group in lengths)
        if unpadded and order == sorted(order) and sum(map(sum, lengths)) == sum(counts):
            return  # the slots are the tokens, so views do

        starts = torch.tensor([0, *accumulate(counts)], device="cpu")
        token_parts, real_parts = [], []
        for bucket in buckets:
            places, real = bucket.key_places() if of_keys else bucket.query_places()
            token_parts.append((starts[bucket.sequences, None] + places).flatten())
            real_parts.append(real.flatten())
        tokens = torch.cat(token_parts)
        self._tokens = tokens.to(device)
        if not of_keys:
            real_slots = torch.cat(real_parts).nonzero().flatten()
            self._slots = real_slots[tokens[real_slots].argsort()].to(device)

    def spread(self, packed: Tensor) -> list[Tensor]:
        # One gather and one split for all buckets: the backward of each would fill a whole gradient.
        if self._tokens is not None:
            packed = packed.index_select(0, self._tokens)
        sizes = [count * length for count, length in self._shapes]
        parts = packed.split(sizes) if len(sizes) > 1 else [packed]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def collect(self, padded: list[Tensor]) -> Tensor:
        parts = [part.flatten(0, 1) for part in padded]
        slots = torch.cat(parts) if len(parts) > 1 else parts[0]
        return slots if self._slots is None else slots.index_select(0, self._slots)


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_counts: list[int],
    key_counts: list[int],
    layout: CacheLayout | None,
    options: Options,
) -> Result:
    """With a `layout`, k and v are paged. The output is (Tq, H, Dv) and the log-sum-exp (H, Tq)."""
    buckets = make_buckets(query_counts, key_counts, options, q)
    if not buckets:
        return _attend_without_queries(q, k, v, options)

    queries = _Arrangement(query_counts, buckets, False, q.device)
    if layout is None:
        same = key_counts == query_counts
        keys = queries if same else _Arrangement(key_counts, buckets, True, q.device)
        k_parts, v_parts = keys.spread(k), keys.spread(v)
    else:
        cells = [layout.locate(bucket.sequences, bucket.key_places()[0], q.device) for bucket in buckets]
        k_parts, v_parts = [k[where] for where in cells], [v[where] for where in cells]
    results = [
        attend(q_part, k_part, v_part, bucket.options(options), bucket.key_mask(q.device))
        for bucket, q_part, k_part, v_part in zip(buckets, queries.spread(q), k_parts, v_parts, strict=True)
    ]

    out = queries.collect([result.out for result in results])
    if not options.wants_lse:
        return Result(out)
    lse = queries.collect([result.lse.mT for result in results if result.lse is not None]).T.contiguous()
    if not options.wants_weights:
        return Result(out, lse)
    weights = q.new_zeros(len(query_counts), q.shape[1], max(query_counts), max(key_counts))
    for bucket, result in zip(buckets, results, strict=True):
        assert result.weights is not None
        _copy_unpadded(weights, result.weights, bucket)
    return Result(out, lse, weights)


def _attend_without_queries(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    """An empty result that is still joined to its inputs, so that they get gradients."""
    k, v = (tensor.flatten(0, -3)[None, :0] for tensor in (k, v))
    out, lse, _ = attend(q[None], k, v, options._replace(slopes=None))
    return Result(out[0], None if lse is None else lse[0])


def _copy_unpadded(weights: Tensor, padded: Tensor, bucket: Bucket) -> None:
    for square, index, rows, columns in zip(
        padded, bucket.sequences, bucket.query_counts, bucket.key_counts, strict=True
    ):
        if bucket.pads_in_front:
            square = square[:, square.shape[1] - rows :, square.shape[2] - columns :]
        weights[index, :, :rows, :columns] = square[:, :rows, :columns]
