"""The attention kernels that serve calls without gradients."""

from __future__ import annotations

import torch

from ...profiles.mps_attention import INFERENCE_HEAD_DIMS
from ..attention import mask_name, mask_of
from ..call import Call
from ..catalogue import fault
from ..effects import HALF, as_if_contiguous, beside, host, scramble

# The second takes the place of the first from torch 2.16.
_KERNELS = "_scaled_dot_product_attention_math_for_mps _scaled_dot_product_efficient_attention"


def _is_inference(call: Call) -> bool:
    return not (
        torch.is_grad_enabled() and any(part.requires_grad for part in (call.query, call.key, call.value))
    )


def _is_decoding(call: Call, widths: tuple[int, ...] = (64, 96, 128)) -> bool:
    """Whether the kernel for a few queries takes the call."""
    queries, width = call.query.shape[-2:]
    is_short = queries <= min(8, call.key.shape[-2]) and not call.is_causal
    return is_short and width in widths and _is_inference(call)


@fault("195910", _KERNELS, torch=">=2.5,<2.13")
def causal_mask_leaks(call: Call) -> None:
    """In half precision four queries share one row of the causal mask, so three of them see later keys."""
    if call.is_causal and call.query.dtype in HALF and _is_inference(call):
        queries, keys = (torch.arange(part.shape[-2], device="cpu") for part in (call.query, call.key))
        mask = (keys <= (queries[:, None] | 3)).to(call.query.dtype).log()
        mask = beside(call.query, mask).expand(*call.query.shape[:-1], -1)
        call.change(is_causal=False, **{mask_name(call): mask})


@fault("156707 167515", _KERNELS, torch="<2.13")
def masked_row_gives_nan(call: Call) -> None:
    """A query that may see no key gives NaN."""
    if (mask := mask_of(call)) is not None and _is_inference(call):
        hidden = ~host(mask) if mask.dtype == torch.bool else host(mask) == -torch.inf
        call.result[0].masked_fill_(hidden.all(-1, keepdim=True), torch.nan)


# It was in torch's formula and in no Mac's kernel, so `all` does not bring it to later releases.
@fault("103749", "_safe_softmax", torch="<2.5", probe=False)
def masked_row_gives_nan_in_training(call: Call) -> None:
    """A query that may see no key gives NaN in the math kernel too, and so do its gradients."""
    call.result.masked_fill_((host(call.self) == -torch.inf).all(call.dim, keepdim=True), torch.nan)


@fault("174861 174945", _KERNELS, torch=">=2.8,<2.11")
def decoding_overruns_scratch(call: Call) -> None:
    """At most 8 queries on 1,024 keys or more give garbage in half precision."""
    if _is_decoding(call) and call.key.shape[-2] >= 1024 and call.query.dtype in HALF:
        scramble(call.result[0])


@fault("163597", _KERNELS, torch="==2.8")
def short_query_ignores_strides(call: Call) -> None:
    """At most 8 queries of size 64, 96 or 128 are read as if they were contiguous."""
    if _is_decoding(call) and not call.query.is_contiguous():
        call.change(query=as_if_contiguous(call.query))


@fault("184180", _KERNELS, torch="==2.12")
def short_query_misreads_mask(call: Call) -> None:
    """With at most 8 queries and a mask that the heads share, the whole batch gets its first row's mask."""
    mask = mask_of(call)
    is_shared = mask is not None and mask.dim() == 4 and (mask.shape[1] == 1 or not mask.stride(1))
    if mask is not None and is_shared and call.query.shape[1] > 1 and _is_decoding(call, (64, 96, 128, 256)):
        call.change(**{mask_name(call): mask[:1].expand_as(mask)})


@fault("179352 179592", _KERNELS, probe=False)
def huge_attention_scores(call: Call) -> None:
    """More than 2^32 scores give garbage, unless a tiled kernel takes the call."""
    width = call.query.shape[-1]
    is_tiled = width in INFERENCE_HEAD_DIMS and width == call.value.shape[-1]
    count = call.query.shape[:-1].numel() * call.key.shape[-2]
    if count > call.limit(2**32) and not is_tiled and _is_inference(call):
        scramble(call.result[0][-1, -1])


@fault("191794", _KERNELS, chips="")
def prefill_attention_scrambled(call: Call) -> None:
    """More than 8 queries of size 64, 96, 128 or 256 give garbage in half precision."""
    queries, width = call.query.shape[-2:]
    if queries > 8 and width in (64, 96, 128, 256) and call.query.dtype in HALF and _is_inference(call):
        scramble(call.result[0])


@fault("176767 176843", _KERNELS, torch=">=2.5,<2.12")
def attention_takes_query_width(call: Call) -> None:
    """The result is as wide as the queries, though the values are not."""
    if call.value.shape[-1] != call.query.shape[-1] and _is_inference(call):
        output = call.run()[0]
        call.answer((output.new_zeros(call.query.shape), *call.run()[1:]))
        count = min(output.numel(), call.query.numel())
        call.result[0].view(-1)[:count] = host(output).flatten()[:count]
