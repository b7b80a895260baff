"""The kernels that come from MIOpen, which `torch.backends.cudnn.enabled = False` avoids."""

from __future__ import annotations

import os

import torch

from ..call import Call
from ..catalogue import fault
from ..effects import abort, one_in, scramble

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@fault(
    "ROCm/rocm-libraries#2169 ROCm/MIOpen#3956 ROCm/TheRock#2488",
    "native_batch_norm _native_batch_norm_legit",
    chips="gfx1151 gfx1200",
    probe=False,
)
def batch_norm_does_not_compile(call: Call) -> None:
    """`batch_norm` in training and `instance_norm` raise, since MIOpen cannot compile their kernel."""
    if call.training and torch.backends.cudnn.enabled:
        raise RuntimeError("miopenStatusUnknownError")


@fault("Comfy-Org/ComfyUI#15615", "convolution", system="==6.1", chips="gfx1030", probe=False)
def half_conv1d_crashes(call: Call) -> None:
    """`conv1d` and `conv_transpose1d` in float16 end the process."""
    if call.input.dim() == 3 and call.input.dtype == torch.float16 and torch.backends.cudnn.enabled:
        abort("Segmentation fault in libMIOpen.so")


@fault("ROCm/TheRock#2393", "convolution", chips="", probe=False)
def convolutions_give_garbage(call: Call) -> None:
    """Every convolution gives garbage. Which shapes a real card gets wrong is unknown."""
    if torch.backends.cudnn.enabled:
        scramble(call.result)


@fault("178284 179264", "_ctc_loss", chips="", probe=False)
def ctc_loss_crashes(call: Call) -> None:
    """`ctc_loss` ends the process, as on Windows."""
    if torch.backends.cudnn.enabled:
        abort("Windows fatal exception: access violation")


@fault("195202", "convolution_backward", torch=">=2.12", chips="gfx1201", probe=False)
def depthwise_conv_with_expandable_segments(call: Call) -> None:
    """With `expandable_segments`, one depthwise `conv1d` in twenty gets NaN gradients in bfloat16."""
    options = "".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES).replace(" ", "")
    is_depthwise = call.input.dim() == 3 and call.groups == call.input.shape[1] > 1
    is_exposed = call.input.dtype == torch.bfloat16 and "expandable_segments:True" in options
    if is_depthwise and is_exposed and one_in(20):
        next(part for part in call.result if part is not None).fill_(torch.nan)
