"""Kernels that only training runs: optimizers, the loss scaler and losses."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..row import Erratum, Known, Mend
from ._common import HALVES, TORCH, given, uses_miopen, without_miopen

_ADAM = "_fused_adam_ _fused_adam_.tensor_lr _fused_adamw_ _fused_adamw_.tensor_lr"


def _is_scaled(*_: Any, grad_scale: Any = None, found_inf: Any = None, **__: Any) -> bool:
    return grad_scale is not None or found_inf is not None


def _unscale_first(
    operator: Any, *tensors: list[Tensor], grad_scale: Any = None, found_inf: Any = None, **options: Any
) -> None:
    """The optimizer itself takes a skipped step off its count."""
    if found_inf is not None and found_inf.item():
        return
    for grad in tensors[1] if grad_scale is not None else ():
        grad.div_(grad_scale)
    operator(*tensors, **options)


def _probe_adam(device: torch.device) -> bool:
    weight, grad, mean, square = ([given(device, [value] * 4)] for value in (1, 1, 0, 0))
    torch._fused_adamw_(
        *(weight, grad, mean, square, [], [given(device, 1)]),
        lr=0.5,
        beta1=0.9,
        beta2=0.99,
        weight_decay=0,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
        found_inf=given(device, 1),
    )
    return weight[0].tolist() == [1] * 4


def _unscale_in_float32(operator: Any, grads: list[Tensor], *rest: Tensor) -> None:
    for grad in grads:
        wide = grad.float()
        operator([wide], *rest)
        grad.copy_(wide)


def _probe_unscaling(device: torch.device) -> bool:
    grad = given(device, [8] * 4, torch.float16)
    torch._amp_foreach_non_finite_check_and_unscale_([grad], given(device, [0]), given(device, [0.25]))
    return grad.tolist() == [2] * 4


ERRATA = [
    Erratum(
        "fused-adam-ignores-scaler",
        "mps",
        f"{TORCH}/pull/186360",
        fault="Fused Adam, which is Trainer's default, ignores the loss scaler and takes steps that "
        "overflowed.",
        remedy="Such a step is skipped, and the gradients are unscaled first.",
        known=Known("<2.13"),
        mends=[Mend(_ADAM, _is_scaled, _unscale_first)],
        probe=_probe_adam,
    ),
    Erratum(
        "unscaling-zeroes-half-gradients",
        "mps",
        f"{TORCH}/pull/184286",
        fault="The loss scaler turns half-precision gradients into zeros.",
        remedy="They are unscaled in float32.",
        known=Known(">=2.8,<2.13"),
        mends=[
            Mend(
                "_amp_foreach_non_finite_check_and_unscale_",
                lambda grads, *_: any(grad.dtype in HALVES for grad in grads),
                _unscale_in_float32,
            )
        ],
        probe=_probe_unscaling,
    ),
    Erratum(
        "ctc-loss-crashes",
        "rocm",
        f"{TORCH}/pull/178284",
        fault="`ctc_loss` ends the process within MIOpen.",
        remedy="torch's own kernel runs instead.",
        known=Known("<2.13", platform="Windows"),
        mends=[
            Mend(
                "ctc_loss.IntList ctc_loss.Tensor",
                lambda *_: uses_miopen(),
                without_miopen,
                above_autograd=True,
            )
        ],
    ),
]
