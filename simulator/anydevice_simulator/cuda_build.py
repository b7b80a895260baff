"""Makes PyPI's default build of torch, which has CUDA compiled in, behave as the CPU build does."""

from __future__ import annotations

import torch

from . import native


def hide_cuda() -> None:
    """Or else torch would prefer it to the simulated device, and rocm's tensors would reach its kernels."""
    native.ops.hide_cuda()
    native.assign(torch._C, _has_cuda=False, _has_cudnn=False, _has_cusparselt=False, _has_magma=False)
    native.assign(torch.version, cuda=None)
    if torch.distributed.is_available():
        native.assign(torch.distributed.distributed_c10d, _NCCL_AVAILABLE=False)
    del torch._C._cuda_getDeviceCount  # torch.cuda takes this one for all its bindings
    only_nvidias = native.with_kernel_for("CUDA") - native.with_kernel_for("CPU")
    native.ops.withdraw_cuda_kernels([f"aten::{name}" for name in only_nvidias])
