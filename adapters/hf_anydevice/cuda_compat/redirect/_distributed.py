"""Redirects the `nccl` backend, DistributedDataParallel and DataParallel."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.utils import _to_kwargs
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel

from ..._messages import warn_once
from ..._releases import is_older
from ...patching import Original, Patcher
from ._callers import called_by_script, show
from ._devices import Devices, rewrite_arguments


def install(devices: Devices, patch: Patcher) -> None:
    _run_data_parallel_on_one_card(devices, patch)
    if not dist.is_available():
        return
    _replace_nccl(devices, patch)
    translations = {"device_ids": devices.each_like, "output_device": devices.like}
    rewrite_arguments(patch, DistributedDataParallel, "__init__", **translations)
    if not devices.have_streams:

        @patch.around(DistributedDataParallel, "__init__")
        def without_side_stream(original: Original, self: Any, /, *arguments: Any, **options: Any) -> None:
            original(self, *arguments, **options)
            self.use_side_stream_for_tensor_copies = False


def _replace_nccl(devices: Devices, patch: Patcher) -> None:
    from . import _staged_group

    own = devices.backend.distributed_backend
    name = own or _staged_group.NAME

    def translate(backend: Any) -> Any:
        if not isinstance(backend, str) or "nccl" not in backend.lower():
            return backend
        if own is None:
            return _staged_group.register(devices.type, patch)
        return re.sub(r"\bnccl\b", own, re.sub(r"\bcuda\b", devices.type, backend.lower()))

    rewrite_arguments(patch, dist, "init_process_group", backend=translate)
    rewrite_arguments(patch, dist, "new_group", backend=translate)
    rewrite_arguments(patch, dist.device_mesh, "init_device_mesh", device_type=devices.kind)
    stock_init, stock_name = dist.init_process_group, dist.get_backend

    def init_process_group(backend: Any = None, *arguments: Any, **options: Any) -> None:
        # On NVIDIA, gloo and the default take CUDA tensors too.
        if devices.count and (backend is None or (backend == "gloo" and own is None)):
            backend = "cpu:gloo,cuda:nccl"
        if "device_id" in options:
            card = devices[options["device_id"]]
            # A group that works on the host is bound to no card, and before 2.7 torch binds only to CUDA's.
            options["device_id"] = card if own and not is_older("torch", "2.7") else None
        stock_init(backend, *arguments, **options)

    def get_backend(group: Any = None) -> str:
        return dist.Backend.NCCL if (true := stock_name(group)) == name else true

    redirects = {
        "get_backend": get_backend,
        "init_process_group": init_process_group,
        "is_nccl_available": lambda: True,
    }
    show(dist, redirects, patch)


def _run_data_parallel_on_one_card(devices: Devices, patch: Patcher) -> None:
    """Its scatter and gather are compiled for CUDA alone, so one card takes the whole batch."""

    def first_of(cards: Any) -> torch.device:
        numbers = [devices.card(card) for card in cards or range(devices.count)]
        if len(numbers) > 1:
            warn_once(f"DataParallel uses one {devices.type} card. For more, use DistributedDataParallel.")
        return devices[numbers[0]]

    def call(module: Module, card: torch.device, inputs: Any, options: Any) -> Any:
        moved_inputs, moved_options = _to_kwargs(inputs, options, card, False)
        return module(*moved_inputs[0], **moved_options[0]) if moved_inputs else module()

    stock_init = DataParallel.__init__

    def init(
        self: Any, module: Module, device_ids: Any = None, output_device: Any = None, dim: int = 0
    ) -> None:
        if not devices.count or not called_by_script():
            return stock_init(self, module, device_ids, output_device, dim)
        Module.__init__(self)
        self.src_device_obj = first_of(device_ids)
        self.module = module.to(self.src_device_obj)
        self.device_ids = [self.src_device_obj.index]
        self.output_device = self.src_device_obj.index
        self.dim = dim
        return None

    patch.set(DataParallel, "__init__", init)

    @patch.around(DataParallel, "forward")
    def forward(original: Original, self: Any, /, *inputs: Any, **options: Any) -> Any:
        if len(self.device_ids) != 1:
            return original(self, *inputs, **options)
        return call(self.module, devices[self.device_ids[0]], inputs, options)

    def data_parallel(
        module: Module,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        if not isinstance(inputs, tuple):
            inputs = () if inputs is None else (inputs,)
        return call(module, first_of(device_ids), inputs, module_kwargs)

    show(torch.nn.parallel, {"data_parallel": data_parallel}, patch)
