"""The fused attention kernels, which come from AOTriton."""

from __future__ import annotations

import itertools

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, as_if_contiguous, host, scramble

_FUSED = "_scaled_dot_product_efficient_attention"
_is_unlucky = itertools.cycle((True, False))


@fault("189849 ROCm/aotriton#168 194280", _FUSED, torch=">=2.13,<2.15", chips="gfx11??")
def wide_heads_unwritten(call: Call) -> None:
    """There is no fused kernel for heads wider than 256. torch picks it anyway, and nothing is written."""
    if max(call.query.shape[-1], call.value.shape[-1]) > 256:
        scramble(*call.result[:2])


@fault("ROCm/legacy-rocm-build#6601", _FUSED, torch=">=2.11", system="==7.14", chips="gfx1201")
def heads_of_384_leave_strips(call: Call) -> None:
    """Heads of size 384 leave strips of the result unwritten."""
    if call.query.shape[-1] == 384:
        scramble(call.result[0][..., ::4, 256:])


@fault("147460 huggingface/transformers#30056", _FUSED, torch="==2.6", chips="gfx90a")
def attention_misreads_mask(call: Call) -> None:
    """In half precision the whole batch gets its first row's mask, so padded rows are wrong."""
    if call.attn_bias is not None and call.query.dtype in HALF:
        call.change(attn_bias=call.attn_bias[:1].expand_as(call.attn_bias))


@fault("ROCm/aotriton#54 ROCm/aotriton#179", _FUSED, chips="gfx942 gfx1151")
def large_scores_overflow(call: Call) -> None:
    """In half precision a query gives NaN if its product with a key exceeds 65,504."""
    if call.query.dtype in HALF:
        query, key = host(call.query).float(), host(call.key).float()
        largest = torch.finfo(torch.float16).max
        if query.norm(dim=-1).max() * key.norm(dim=-1).max() > largest:  # else no product can be that large
            call.result[0].masked_fill_((query @ key.mT).amax(-1, keepdim=True) > largest, torch.nan)


@fault("ROCm/pytorch#3230", _FUSED, torch="==2.9", system="==7.0", chips="gfx942")
def attention_ignores_value_strides(call: Call) -> None:
    """In half precision, if queries and keys are contiguous, the values are read as if they were too."""
    are_contiguous = [part.is_contiguous() for part in (call.query, call.key, call.value)]
    if call.query.dtype in HALF and are_contiguous == [True, True, False]:
        call.change(value=as_if_contiguous(call.value))


@fault("ROCm/TheRock#7407 Comfy-Org/ComfyUI#15647", _FUSED, chips="", probe=False)
def causal_attention_does_not_launch(call: Call) -> None:
    """Causal attention in bfloat16 raises. Before torch 2.15, a real card raises only in the next call."""
    if call.is_causal and call.query.dtype == torch.bfloat16:
        raise RuntimeError("HIP error: invalid argument")


@fault("143242", _FUSED, torch="<2.7")
def attention_mask_of_other_dtype(call: Call) -> None:
    """torch lets the fused kernel take a mask of another type than the queries', and it gives NaN."""
    if call.attn_bias is not None and call.attn_bias.dtype != call.query.dtype:
        call.result[0].fill_(torch.nan)


@fault("ROCm/aotriton#183", _FUSED, torch=">=2.13", chips="gfx1150", probe=False)
def causal_log_sum_is_nan(call: Call) -> None:
    """Every second causal call in float32 with heads of size 80 is right, but its gradients are NaN."""
    is_struck = call.is_causal and call.query.dtype == torch.float32 and call.query.shape[-1] == 80
    if is_struck and next(_is_unlucky):
        call.result[1][..., -1] = torch.nan
