"""Collectives on simulated tensors. gloo moves the bytes, under the name of the vendor's library.

A group serves only the devices that its backend serves on hardware, so a wrong choice fails here too.
"""

from __future__ import annotations

import datetime
import types
from typing import Any

import torch
import torch.distributed as dist

from . import native

_library = torch.library.Library("c10d", "IMPL")


def _route(error: str = "") -> None:
    native.ops.route_to_host([f"c10d::{name}" for name in native.with_kernel_for("CPU", "c10d")], error, True)


def install_nccl() -> None:
    class ProcessGroupNCCL(dist.ProcessGroupGloo):
        Options: Any = types.SimpleNamespace

        def __init__(self, store: Any, rank: int, size: int, options: Any, device: Any = None) -> None:
            super().__init__(store, rank, size, options._timeout)

    _route()
    native.assign(
        dist.distributed_c10d,
        ProcessGroupNCCL=ProcessGroupNCCL,
        ProcessGroupNCCL2=ProcessGroupNCCL,
        _NCCL_AVAILABLE=True,
        default_pg_nccl_timeout=datetime.timedelta(minutes=10),
    )


def install_cncl() -> None:
    _route()
    if torch.__version__ < "2.5":  # which leaves it to a plug-in to let autograd pass these by
        for name in native.with_kernel_for("CPU", "c10d"):
            _library.impl(name, torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    dist.Backend.register_backend("cncl", dist.ProcessGroupGloo, devices=["mlu"])
    dist.Backend.backend_capability["gloo"].append("mlu")


def refuse(error: str) -> None:
    """`error` has a `{}` for the operator's name."""
    _route(error)
