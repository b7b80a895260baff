"""Optimizers and loss scaling."""

from __future__ import annotations

from ..call import Call
from ..catalogue import fault
from ..effects import HALF, host


@fault("186360", "_fused_adam _fused_adamw", torch="<2.13")
def fused_adam_ignores_scaler(call: Call) -> None:
    """Fused Adam and AdamW neither unscale the gradients nor skip a step that overflowed."""
    call.change(grad_scale=None, found_inf=None)


@fault("184286", "_amp_foreach_non_finite_check_and_unscale", torch="<2.13")
def unscale_zeroes_half_gradients(call: Call) -> None:
    """The loss scaler reads its float32 factor in the gradients' type, and in half precision that is zero."""
    call.run()
    for gradient in call.self:
        if gradient.dtype in HALF:
            host(gradient).zero_()
