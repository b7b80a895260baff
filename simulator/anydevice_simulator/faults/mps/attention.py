"""The attention kernels that serve calls without gradients."""

from __future__ import annotations

import torch

from ..attention import mask_name, mask_of
from ..call import Call
from ..catalogue import fault
from ..effects import HALF, beside, host

# The second takes the place of the first from torch 2.16.
_KERNELS = "_scaled_dot_product_attention_math_for_mps _scaled_dot_product_efficient_attention"


def _is_inference(call: Call) -> bool:
    return not (
        torch.is_grad_enabled() and any(part.requires_grad for part in (call.query, call.key, call.value))
    )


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


# It was torch's own formula on every device, and no Mac's kernel, so `all` does not bring it to later releases.
@fault("103749", "_safe_softmax", torch="<2.5", probe=False)
def masked_row_gives_nan_in_training(call: Call) -> None:
    """A query that may see no key gives NaN in the math kernel too, and so do its gradients."""
    call.result.masked_fill_((host(call.self) == -torch.inf).all(call.dim, keepdim=True), torch.nan)
