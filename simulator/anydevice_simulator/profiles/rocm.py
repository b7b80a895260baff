"""AMD ROCm. `torch.cuda` runs as it ships; this supplies what lies beneath it."""

from __future__ import annotations

import functools
import os
import re
import types
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.cuda.nccl
from torch import Tensor

from .. import (
    accelerator_kernels,
    cards,
    collectives,
    generators,
    operator_table,
    releases,
    routing,
    sdpa,
    sparse,
    storage,
    streams,
)
from ..native import assign, ops
from ..settings import Settings
from ..visibility import visible_cards
from . import rocm_rms_norm

_FUSED = releases.ROCM_FUSED_CARDS()
_FUSED_BY_FLAG = ["gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153", "gfx1200"]
# That of torch 2.13, which stands for every release: no other ROCm wheel was at hand.
_IN_THE_WHEEL = sorted(
    {"gfx900", "gfx906", "gfx908", "gfx950", "gfx1030", "gfx1100", "gfx1201", *_FUSED, *_FUSED_BY_FLAG}
    - {"gfx1152", "gfx1153"}
)
# Libraries read these to choose between code paths. They are a large Radeon's, whatever the arch.
_PLAUSIBLE_PROPERTIES = {
    "is_integrated": 0,
    "is_multi_gpu_board": 0,
    "multi_processor_count": 48,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "regs_per_multiprocessor": 196_608,
    "xcc_count": 1,
    "pci_domain_id": 0,
    "pci_device_id": 0,
    "shared_memory_per_block_optin": 2**16,
    "L2_cache_size": 6 * 2**20,
    "clock_rate": 2_300_000,
    "memory_clock_rate": 1_249_000,
    "memory_bus_width": 384,
    "shared_memory_per_block": 2**16,
    "shared_memory_per_multiprocessor": 2**16,
}
_FLAG = "TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"


def install(settings: Settings) -> None:
    count = visible_cards(settings.devices, "ROCR_VISIBLE_DEVICES")
    count = visible_cards(count, "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    count = visible_cards(count, "GPU_DEVICE_ORDINAL")
    fork_error = (
        "Cannot re-initialize CUDA in forked subprocess. "
        "To use CUDA with multiprocessing, you must use the 'spawn' start method"
    )
    ops.create("cuda", "HIP", count, settings.memory, fork_error)
    true_arch = settings.arch.partition(":")[0]
    arch = _overridden_arch() or true_arch
    if not count:
        ops.break_runtime("No HIP GPUs are available")
    if arch not in _IN_THE_WHEEL or (arch != true_arch and arch[:-1] != true_arch[:-1]):
        ops.break_kernels("HIP error: invalid device function")

    routing.route_all_but("CUDA", operator_table.lacking("CUDA"), accelerator_kernels.CUDA_KERNELS, None)
    routing.route_formulas("CUDA", accelerator_kernels.RECURRENT_FORMULAS)
    sparse.install("CUDA")
    _install_attention(arch, takes_any_mask="attention-mask-of-other-dtype" in settings.faults)
    if settings.may_spoil("rms_norm"):
        rocm_rms_norm.install()
    if settings.distributed:
        collectives.install_nccl()
    storage.install("cuda")
    generators.install("cuda")
    _supply_bindings(settings, count)
    _supply_properties(settings, settings.arch.replace(true_arch, arch))
    _supply_data_parallel()
    assign(torch.cuda.nccl, version=lambda: (2, 27, 0))  # asked whenever a collective fails
    version = f"{releases.text(settings.rocm)}.0"
    assign(torch.version, hip=version, rocm=version, cuda=None)


def _overridden_arch() -> str | None:
    found = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    return "gfx{}{:x}{:x}".format(*map(int, found.groups())) if found else None


def _install_attention(arch: str, takes_any_mask: bool) -> None:
    @functools.cache  # the runtime reads the flag at its first choice of a kernel, and never again
    def has_kernels() -> bool:
        if arch not in _FUSED_BY_FLAG or not releases.ROCM_FUSES_BY_FLAG():
            return arch in _FUSED
        if os.environ.get(_FLAG) == "1":
            return True
        for kernel in ("Flash", "Mem"):
            message = f"{kernel} Efficient attention on Current AMD GPU is still experimental."
            warnings.warn(f"{message} Enable it with {_FLAG}=1.", stacklevel=1)
        return False

    def efficient(call: sdpa.Call) -> bool:
        mask, dtype = call.attn_mask, call.query.dtype
        takes_mask = mask is None or takes_any_mask or mask.dtype in (torch.bool, dtype)
        return has_kernels() and takes_mask and call.has_equal_heads and dtype in (*sdpa.HALF, torch.float32)

    sdpa.install("CUDA", lambda call: has_kernels() and call.suits_flash, efficient)


def _supply_bindings(settings: Settings, count: int) -> None:
    def init() -> None:
        ops.use()
        assign(torch.cuda, default_generators=tuple(map(ops.default_generator, range(count))))

    def count_by_runtime() -> int:
        ops.start_driver()
        return count

    def exchange(index: int) -> int:
        if index < 0:
            return -1
        torch.cuda._lazy_init()
        return cards.select(index)

    bindings = {
        "init": init,
        "isInBadFork": ops.forked_after_start,
        "getDeviceCount": count_by_runtime,
        "getDevice": cards.current,
        "setDevice": exchange,
        "exchangeDevice": exchange,
        "maybeExchangeDevice": lambda index: exchange(index),  # the compiler tells the two apart by identity
        "canDeviceAccessPeer": lambda one, other: one != other,
        "hasPrimaryContext": lambda index: torch.cuda.is_initialized(),
        "getArchFlags": lambda: " ".join(_IN_THE_WHEEL),
        "getCompiledVersion": lambda: 100 * settings.rocm[0] + settings.rocm[1],
        "synchronize": ops.synchronize,
        "getCurrentStream": lambda index: tuple(cards.stream(index).values()),
        "getDefaultStream": lambda index: tuple(cards.stream(index, default=True).values()),
        "getCurrentRawStream": lambda index: cards.stream(index)["stream_id"],
        "setStream": cards.select_stream,
        "isCurrentStreamCapturing": lambda: False,
        "get_sync_debug_mode": lambda: 0,
        "ipc_collect": lambda: None,
        "clearCublasWorkspaces": lambda: None,
        "emptyCache": cards.empty_caches,
        "memoryStats": cards.memory_stats,
        "resetPeakMemoryStats": cards.reset_peaks,
        "resetAccumulatedMemoryStats": cards.reset_totals,
        "getMemoryFraction": ops.memory_fraction,
        "setMemoryFraction": ops.set_memory_fraction,
        "getAllocatorBackend": lambda: "native",
    }
    assign(torch._C, _has_cuda=True, **{f"_cuda_{name}": binding for name, binding in bindings.items()})
    # torch.cuda took these while it was imported, when it found placeholders or NVIDIA's.
    assign(
        torch.cuda,
        _is_in_bad_fork=ops.forked_after_start,
        _exchange_device=exchange,
        _maybe_exchange_device=bindings["maybeExchangeDevice"],
        _raw_device_count_amdsmi=lambda: settings.devices if settings.amdsmi else -1,
        _cudart=types.SimpleNamespace(cudaMemGetInfo=cards.free_and_total),
    )
    # `torch.compiler.reset()` imports these from any build that has CUDA.
    assign(torch._C, _cuda_CUDAAllocator_AllocatorState=object, _set_cached_tensors_enabled=lambda _: None)
    assign(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=bindings["isCurrentStreamCapturing"])
    assign(streams.Stream, cuda_stream=streams.Stream.stream_id)
    for module in (torch.cuda, torch.cuda.streams):
        assign(module, Stream=streams.Stream, Event=streams.Event)


def _supply_properties(settings: Settings, arch: str) -> None:
    number = arch.partition(":")[0].removeprefix("gfx")

    def properties(index: int) -> types.SimpleNamespace:
        return types.SimpleNamespace(
            name=f"AMD gfx{number} (simulated)",
            gcnArchName=arch,
            major=int(number[:-2]),
            minor=int(number[-2], 16),
            total_memory=settings.memory,
            warp_size=64 if number.startswith("9") else 32,
            pci_bus_id=index,
            uuid=str(uuid.UUID(int=index)),
            **_PLAUSIBLE_PROPERTIES,
        )

    assign(torch.cuda, _get_device_properties=properties)


def _supply_data_parallel() -> None:
    """Trainer wraps a model in `nn.DataParallel` when one process sees several cards."""

    def scatter(whole: Tensor, targets: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
        parts = whole.split(list(sizes), dim) if sizes else whole.chunk(len(targets), dim)
        return [part.cuda(card) for part, card in zip(parts, targets, strict=False)]

    def gather(parts: Sequence[Tensor], dim: int, card: int | None) -> Tensor:
        return torch.cat([part.cpu() if card == -1 else part.cuda(card) for part in parts], dim)

    # Its sums then go by copies, without a warning.
    assign(torch.cuda.nccl, is_available=lambda tensors: False)
    assign(
        torch._C,
        _scatter=scatter,
        _gather=gather,
        _broadcast=lambda tensor, targets: [tensor.cuda(card) for card in targets],
        _broadcast_coalesced=lambda tensors, targets, _: [
            [t.cuda(card) for t in tensors] for card in targets
        ],
    )
