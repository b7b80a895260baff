"""torch-mlu-stub: stands in for Cambricon's `torch_mlu`. It is on `sys.path` only under the mlu profile."""

import sys
import warnings

import torch
import torch.utils.checkpoint

from anydevice_simulator.native import assign
from anydevice_simulator.profiles.mlu import create_device

from . import mlu
from ._settings import settings
from .backends import cnnl
from .backends import mlu as switches

__version__ = "1.22.0+simulated"


def _ignore_cuda_switch(value: bool) -> None:
    warnings.warn(
        "When using MLU device, the cuda API does not take effect. "
        "Please use torch.backends.mlu.matmul.allow_tf32.",
        stacklevel=3,
    )


create_device(settings)
torch._register_device_module("mlu", mlu)
torch.utils.backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
torch.utils.checkpoint.DefaultDeviceType.set_device_type("mlu")
assign(torch.version, mlu=None)
assign(torch._C, _set_cublas_allow_tf32=_ignore_cuda_switch)
assign(torch.backends, mlu=switches, cnnl=cnnl)
sys.modules.update({"torch.backends.mlu": switches, "torch.backends.cnnl": cnnl})
sys.modules.update({f"torch.mlu.{name}": getattr(mlu, name) for name in ("amp", "memory", "random")})
