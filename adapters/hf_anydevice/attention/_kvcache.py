"""flash_attn's function for decoding against a KV cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops.autocast import without_autocast
from ._buckets import make_buckets
from ._cache_layout import CacheLayout, read_block_table
from ._checks import DENSE, PAGED, check_batch, check_qkv, read_integers, read_options
from ._dispatch import attend
from ._problem import Options, Result
from ._rotary import check_tables, rotate


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Write k and v (B, new, Hk, D) into the caches (rows, length, Hk, D), then attend from q to them.

    The caches get no gradient through what is written. Options not listed are `flash_attn_func`'s.

    Args:
        rotary_cos, rotary_sin: (positions, rotary_dim / 2). New key t is turned to `cache_seqlens` + t,
            and so is query t if causal or windowed; otherwise every query is turned to `cache_seqlens`.
        cache_seqlens: An int or (B,): where each sequence ends before this call. It is not advanced.
        cache_batch_idx: (B,) the cache row of each sequence.
        cache_leftpad: (B,) where each sequence starts.
        block_table: (B, pages a sequence); the caches are then (pages, page size, Hk, D).
        rotary_interleaved: Pair neighbouring dimensions, rather than the two halves.
        num_splits: Ignored; it tunes flash_attn's CUDA kernel.
        return_softmax_lse: Return (out, log-sum-exp (B, H, Lq)).
    """
    check_qkv(
        q, k_cache, v_cache, DENSE, DENSE if block_table is None else PAGED, ("q", "k_cache", "v_cache")
    )
    options = read_options(
        q, len(q), 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, s_aux, return_softmax_lse
    )
    new_count = _count_new_tokens(q, k, v, k_cache, v_cache)
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("cache_seqlens is needed to know where k and v go")
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    old_stops = _read_per_sequence("cache_seqlens", cache_seqlens, q)
    starts = _read_per_sequence("cache_leftpad", 0 if cache_leftpad is None else cache_leftpad, q)
    stops = [stop + new_count for stop in old_stops]
    if any(start > stop for start, stop in zip(starts, old_stops, strict=True)):
        raise ValueError("cache_leftpad lies beyond cache_seqlens")

    if block_table is None:
        layout = _read_rows(cache_batch_idx, k_cache, stops, q)
    elif cache_batch_idx is not None or cache_leftpad is not None:
        raise ValueError("block_table goes with neither cache_batch_idx nor cache_leftpad")
    else:
        layout = read_block_table(block_table, k_cache, stops, q)

    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin need each other, and new k and v")
        turned_queries = q.shape[1] if options.left >= 0 or options.right >= 0 else 1
        check_tables(rotary_cos, rotary_sin, q, max(old_stops, default=0) + max(new_count, turned_queries))
        with without_autocast(q.device):
            q = rotate(q, rotary_cos, rotary_sin, _places(old_stops, turned_queries), rotary_interleaved)
            k = rotate(k, rotary_cos, rotary_sin, _places(old_stops, new_count), rotary_interleaved)

    # Where every sequence fills the same stretch of its own row, slices do and nothing is gathered.
    aligned = block_table is None and cache_batch_idx is None and len({*zip(starts, stops, strict=True)}) == 1
    if k is not None and v is not None:
        cells: tuple[slice, slice] | tuple[Tensor, Tensor]
        if aligned:
            cells = slice(len(q)), slice(old_stops[0], stops[0])
        else:
            cells = layout.locate(range(len(q)), _places(old_stops, new_count), q.device)
        k_cache[cells], v_cache[cells] = k.detach(), v.detach()
    if aligned or q.numel() == 0:
        filled = slice(len(q)), slice(min(starts, default=0), max(stops, default=0))
        result = attend(q, k_cache[filled], v_cache[filled], options)
    else:
        result = _attend_gathered(q, k_cache, v_cache, layout, starts, stops, options)
    return (result.out, result.lse) if return_softmax_lse else result.out


def _attend_gathered(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: CacheLayout,
    starts: list[int],
    stops: list[int],
    options: Options,
) -> Result:
    if options.left >= 0:
        # Keys that have left the window need not be gathered.
        reach = q.shape[1] + options.left
        starts = [max(start, stop - reach) for start, stop in zip(starts, stops, strict=True)]
    key_counts = [stop - start for start, stop in zip(starts, stops, strict=True)]
    buckets = make_buckets([q.shape[1]] * len(q), key_counts, options, q)
    results = []
    for bucket in buckets:
        places = bucket.key_places()[0] + _places([starts[index] for index in bucket.sequences], 1)
        cells = layout.locate(bucket.sequences, places, q.device)
        q_part = (
            q if len(buckets) == 1 else q.index_select(0, torch.tensor(bucket.sequences, device=q.device))
        )
        results.append(
            attend(q_part, k_cache[cells], v_cache[cells], bucket.options(options), bucket.key_mask(q.device))
        )
    if len(results) == 1:
        return results[0]
    order = [index for bucket in buckets for index in bucket.sequences]
    back = torch.tensor(order, device="cpu").argsort().to(q.device)
    out = torch.cat([result.out for result in results]).index_select(0, back)
    lses = [result.lse for result in results if result.lse is not None]
    return Result(out, torch.cat(lses).index_select(0, back) if lses else None)


def _places(firsts: list[int], count: int) -> Tensor:
    return torch.tensor(firsts, dtype=torch.int64, device="cpu")[:, None] + torch.arange(count, device="cpu")


def _count_new_tokens(q: Tensor, k: Tensor | None, v: Tensor | None, k_cache: Tensor, v_cache: Tensor) -> int:
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    check_qkv(q, k, v, DENSE, DENSE)
    check_batch("k", len(k), len(q))
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if new.shape[2:] != cache.shape[2:]:
            raise ValueError(
                f"{name} has heads of shape {tuple(new.shape[2:])}, its cache of {tuple(cache.shape[2:])}"
            )
    return k.shape[1]


def _read_per_sequence(name: str, given: int | Tensor, q: Tensor) -> list[int]:
    values = (
        [given] * len(q) if isinstance(given, int) else read_integers(name, given, ("batch",), q).tolist()
    )
    check_batch(name, len(values), len(q))
    if min(values, default=0) < 0:
        raise ValueError(f"{name} must not be negative, but holds {min(values)}")
    return values


def _read_rows(cache_batch_idx: Tensor | None, cache: Tensor, stops: list[int], q: Tensor) -> CacheLayout:
    # Checked here because a device may write past the end without a word.
    row_count, length = cache.shape[:2]
    if max(stops, default=0) > length:
        raise ValueError(f"cache_seqlens and the new tokens come to {max(stops)}, but k_cache holds {length}")
    if cache_batch_idx is None:
        if row_count < len(q):
            raise ValueError(f"k_cache has {row_count} rows, too few for {len(q)} sequences")
        rows = list(range(len(q)))
    else:
        rows = _read_per_sequence("cache_batch_idx", cache_batch_idx, q)
        if max(rows, default=-1) >= row_count:
            raise ValueError(f"cache_batch_idx names row {max(rows)}, but the cache has {row_count}")
    return CacheLayout(_places(rows, 1), max(length, 1))
