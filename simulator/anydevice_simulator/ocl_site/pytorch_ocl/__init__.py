"""Stands in for the OpenCL plug-in `pytorch_ocl`. It is on `sys.path` only under the ocl profile."""

from __future__ import annotations

import contextlib

import torch

import anydevice_simulator

if (_settings := anydevice_simulator.active) is None or _settings.profile != "ocl":
    raise ImportError("This pytorch_ocl is a stub, which works only under HF_ANYDEVICE_SIMULATE=ocl.")

from anydevice_simulator.native import ops as _ops
from anydevice_simulator.profiles.ocl import create_device as _create_device

_CARDS = _settings.devices


class _OCL:
    """`torch.ocl`. As in the real plug-in, it is a class, and this is all of it."""

    @staticmethod
    def device(device: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    @staticmethod
    def synchronize(dev: object = None) -> None:
        _ops.synchronize()

    @staticmethod
    def manual_seed_all(seed: int) -> None:
        _ops.start_driver()
        for index in range(_CARDS):
            _ops.default_generator(index).manual_seed(seed)

    @staticmethod
    def _is_in_bad_fork() -> bool:
        _ops.start_driver()
        return _ops.forked_after_start()

    @staticmethod
    def empty_cache() -> None:
        _ops.start_driver()

    @staticmethod
    def enable_profiling(device: object) -> None:
        _ops.start_driver()

    @staticmethod
    def profile(device: object, path: str | None = None) -> contextlib.nullcontext[None]:
        if path is not None:
            raise NotImplementedError("A simulated device has no kernel times to record.")
        return contextlib.nullcontext()


synchronize, manual_seed_all, empty_cache = _OCL.synchronize, _OCL.manual_seed_all, _OCL.empty_cache

_create_device(_settings)
torch._register_device_module("ocl", _OCL)
