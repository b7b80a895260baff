"""OpenCL, as bare as pytorch_ocl 0.2.0. The device comes with importing the stub in `ocl_site`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import corrupt, routing
from ..accelerator_kernels import Kernels
from ..native import ops
from ..settings import Settings

aten = torch.ops.aten

_FALLS_BACK = routing.Absence("The operator '{}' is not currently supported on the ocl backend.", fatal=False)
# The plug-in's kernels, by the overload that each serves.
_KERNELS = {
    "": """
        _adaptive_avg_pool2d _adaptive_avg_pool2d_backward _local_scalar_dense
        _native_multi_head_attention _transform_bias_rescale_qkv abs binary_cross_entropy
        binary_cross_entropy_backward dot hardswish_ hardswish_backward hardtanh hardtanh_
        hardtanh_backward log_sigmoid_backward log_sigmoid_forward logit masked_select max min mse_loss
        mse_loss_backward native_batch_norm native_batch_norm_backward native_dropout_backward
        native_layer_norm native_layer_norm_backward normal_ relu relu_ sigmoid sigmoid_ tanh tanh_
        uniform_ zero_""",
    ".out": """
        _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data _upsample_nearest_exact2d
        abs add addcdiv addcmul addmm amax amin argmax atan avg_pool2d bitwise_not bmm cat ceil clamp
        clamp_min div exp gelu hardsigmoid leaky_relu log logit maximum mean minimum mm mul neg reciprocal
        round sgn sigmoid silu sqrt sub tanh upsample_bilinear2d upsample_nearest2d""",
    ".grad_input": """
        _upsample_nearest_exact2d_backward avg_pool2d_backward binary_cross_entropy_backward gelu_backward
        hardsigmoid_backward leaky_relu_backward log_sigmoid_backward nll_loss_backward sigmoid_backward
        silu_backward tanh_backward threshold_backward upsample_bilinear2d_backward
        upsample_nearest2d_backward""",
    ".output": "log_sigmoid_forward nll_loss_forward",
    ".Tensor_out": "bitwise_and bitwise_or bitwise_xor eq ge gt le lt ne",
    ".Scalar_out": "eq ge gt le lerp lt ne",
    ".Scalar": "fill_",
    ".float": "bernoulli_",
    ".IntList_out": "sum",
    ".int_out": "prod",
    ".start_out": "arange",
    ".Tensor_Scalar_out": "pow",
}
_UNSUPPORTED = {
    torch.complex32: "ComplexHalf",
    torch.complex64: "ComplexFloat",
    torch.complex128: "ComplexDouble",
    torch.float8_e4m3fn: "Float8_e4m3fn",
    torch.float8_e5m2: "Float8_e5m2",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
}
_STORED_ONLY = {
    torch.float16: "Failed to build program source with parameters -Ddtype=half",
    torch.bfloat16: "Unsupported bind as type:float",
}
_MEAN, _SUM = 1, 2


def install(settings: Settings) -> None:
    """Nothing exists before the plug-in is imported."""


def create_device(settings: Settings) -> None:
    torch.utils.backend_registration.rename_privateuse1_backend("ocl")
    ops.make_bare()
    # What a real child prints is not on record; that the plug-in counts it as a bad fork is.
    fork_error = "Cannot use OpenCL in a subprocess that was forked after the parent had started it."
    ops.create("ocl", "OpenCL", settings.devices, settings.memory, fork_error)
    for dtype, name in _UNSUPPORTED.items():
        ops.refuse_allocating(dtype, f"Unsupported data type:{name}")
    for dtype, error in _STORED_ONLY.items():
        ops.refuse_computing(dtype, error)
    if not settings.fp64:
        ops.replace_float64("This device ocl:0 does not support cl_khr_fp64, falling back to float")
    if settings.quirks:
        ops.leave_index_unset()

    present = {name + overload for overload, names in _KERNELS.items() for name in names.split()}
    kernels = _FAULTY_KERNELS | ({"fill_.Scalar": _fill, "zero_": _fill} if settings.quirks else {})
    routing.route("PrivateUse1", present | routing.CONVOLUTIONS, kernels, _FALLS_BACK)
    corrupt(settings)


def _operand(tensor: Tensor) -> Tensor:
    if tensor.dtype in _STORED_ONLY:
        raise RuntimeError(_STORED_ONLY[tensor.dtype])
    return ops.on_host(tensor)


def _on_host(operator: Any, *arguments: Any, **outputs: Tensor) -> Any:
    """For `out=` forms, whose outputs torch has already given their size."""
    hosted = torch.utils._pytree.tree_map_only(Tensor, _operand, (arguments, outputs))
    operator(*hosted[0], **hosted[1])
    first, *others = outputs.values()
    return (first, *others) if others else first


def _cat(tensors: list[Tensor], dim: int = 0, *, out: Tensor) -> Tensor:
    """torch lets `tensor([])` join anything, and that is how a key-value cache starts."""
    if any(tensor.dim() <= dim for tensor in tensors):
        raise RuntimeError("dim does not match shape")
    return _on_host(aten.cat.out, tensors, dim, out=out)


def _fill(target: Tensor, value: Any = 0) -> Tensor:
    if not target.is_contiguous():
        raise RuntimeError("dlprim::Tensor must be contiguous")
    _operand(target).fill_(value)
    return target


def _check_loss(weight: Tensor | None, ignore_index: int) -> None:
    if weight is not None:
        raise RuntimeError("Weight NLLLoss isn't supported")
    if ignore_index >= 0:
        raise RuntimeError("Ignore index isn't supported")


def _nll_loss(
    scores: Tensor, labels: Tensor, weight: Any, reduction: int, ignored: int, **outputs: Tensor
) -> Any:
    """The mean is over all rows, the ignored ones too."""
    _check_loss(weight, ignored)
    summed = _SUM if reduction == _MEAN else reduction
    loss, count = _on_host(aten.nll_loss_forward.output, scores, labels, None, summed, ignored, **outputs)
    ops.on_host(count).fill_(labels.numel())
    if reduction == _MEAN:
        ops.on_host(loss).div_(labels.numel())
    return loss, count


def _nll_loss_backward(*arguments: Any, grad_input: Tensor) -> Tensor:
    _, _, labels, weight, _, ignored, count = arguments
    _check_loss(weight, ignored)
    all_rows = torch.tensor(labels.numel(), dtype=count.dtype, device="cpu")
    return _on_host(aten.nll_loss_backward.grad_input, *arguments[:-1], all_rows, grad_input=grad_input)


_FAULTY_KERNELS: Kernels = {
    "cat.out": _cat,
    "nll_loss_forward.output": _nll_loss,
    "nll_loss_backward.grad_input": _nll_loss_backward,
}
