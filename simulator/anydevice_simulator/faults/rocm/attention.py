"""The fused attention kernels, which come from AOTriton."""

from __future__ import annotations

from ..call import Call
from ..catalogue import fault
from ..effects import scramble

_FUSED = "_scaled_dot_product_efficient_attention"


@fault("189849 ROCm/aotriton#168 194280", _FUSED, torch=">=2.13,<2.15", chips="gfx11??")
def wide_heads_unwritten(call: Call) -> None:
    """There is no fused kernel for heads wider than 256. torch picks it anyway, and nothing is written."""
    if max(call.query.shape[-1], call.value.shape[-1]) > 256:
        scramble(*call.result[:2])
