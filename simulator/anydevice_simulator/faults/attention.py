"""What the faults of attention kernels ask about a call."""

from __future__ import annotations

from torch import Tensor

from .call import Call


def mask_name(call: Call) -> str:
    return "attn_mask" if "attn_mask" in call.given else "attn_bias"


def mask_of(call: Call) -> Tensor | None:
    return call.given[mask_name(call)]
