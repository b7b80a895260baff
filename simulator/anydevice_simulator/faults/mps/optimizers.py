"""Optimizers and loss scaling."""

from __future__ import annotations

from ..call import Call
from ..catalogue import fault


@fault("186360", "_fused_adam _fused_adamw", torch="<2.13")
def fused_adam_ignores_scaler(call: Call) -> None:
    """Fused Adam and AdamW neither unscale the gradients nor skip a step that overflowed."""
    call.change(grad_scale=None, found_inf=None)
