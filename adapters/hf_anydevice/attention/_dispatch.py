"""The choice between the two kernels."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from ._native import fused_attention, sdpa_attention, what_sdpa_lacks
from ._problem import Band, Options, Result
from ._tiled import tiled_attention

# Not thread-local: checkpointing runs the forward pass again on autograd's own threads.
_forced: str | None = None


@contextmanager
def force_kernel(kernel: Literal["tiled", "native"]) -> Iterator[None]:
    """Use one kernel, in every thread, until the block ends.

    "native" calls torch's SDPA even where that is not fused. A call that SDPA cannot express (softcap,
    ALiBi, sinks, the log-sum-exp) warns and runs tiled. Under gradient checkpointing, keep the backward
    pass inside the block too.
    """
    global _forced
    if kernel not in ("tiled", "native"):
        raise ValueError(f"kernel must be 'tiled' or 'native', not {kernel!r}")
    previous, _forced = _forced, kernel
    try:
        yield
    finally:
        _forced = previous


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, real_keys: Tensor | None = None) -> Result:
    """Attention aligned bottom right. `real_keys` (B, Lk) is false at padding."""
    query_count, key_count = q.shape[1], k.shape[1]
    band = Band(key_count - query_count, options.left, options.right).simplified(query_count, key_count)
    return _choose(q, k, v, band, None if real_keys is None else real_keys[:, None, None], options)


def attend_under_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Attention with no band. The mask, boolean or additive, broadcasts to (B, H, Lq, Lk)."""
    mask = mask[(None,) * (4 - mask.ndim)]
    return _choose(q, k, v, Band(0, -1, -1), mask, options).out


def _choose(q: Tensor, k: Tensor, v: Tensor, band: Band, mask: Tensor | None, options: Options) -> Result:
    if _forced != "tiled" and q.numel() > 0 and v.numel() > 0:
        lacking = what_sdpa_lacks(options)
        if lacking is None:
            run = sdpa_attention if _forced == "native" else fused_attention
            out = run(q, k, v, band, mask, options)
            if out is not None:
                return Result(out)
        elif _forced == "native" and not torch.compiler.is_compiling():
            warnings.warn(f"the native kernel has no {lacking}, so this call runs tiled", stacklevel=3)
    return tiled_attention(q, k, v, band, mask, options)
