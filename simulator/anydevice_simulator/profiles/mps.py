"""Apple MPS. `torch.mps` runs as it ships; this supplies what lies beneath it."""

from __future__ import annotations

import importlib
import itertools
import os
import platform
import re
import time

import torch
from torch import Tensor

from .. import (
    accelerator_kernels,
    cards,
    collectives,
    generators,
    operator_table,
    releases,
    routing,
    shaders,
    sparse,
    storage,
)
from ..native import assign, ops
from ..settings import Settings
from . import mps_attention, mps_linear, mps_refusals

_NOT_IMPLEMENTED = routing.Absence(
    "The operator '{}' is not currently implemented for the MPS device. As a temporary fix, you can set the "
    "environment variable `PYTORCH_ENABLE_MPS_FALLBACK=1` to use the CPU as a fallback for this op.",
    fatal=True,
)
_FALLS_BACK = routing.Absence(
    "The operator '{}' is not currently supported on the MPS backend and will fall back to run on the CPU. "
    "This may have performance implications.",
    fatal=False,
)


def install(settings: Settings) -> None:
    # What a real child prints is not on record; that it cannot use Metal is.
    fork_error = "Cannot use MPS in a subprocess that was forked after the parent had started it."
    ops.create("mps", "MPS", 1, settings.memory, fork_error)
    ops.read_copy_sources_late()
    ops.limit_buffers(settings.max_buffer or settings.memory)
    _limit_dtypes(settings)
    if settings.macos < (oldest := releases.MPS_OLDEST_MACOS()):
        ops.break_runtime(f"The MPS backend is supported on macOS {releases.text(oldest)}+.")
    kernels: accelerator_kernels.Kernels = {
        "histc": accelerator_kernels.histc,
        "bincount": _bincount,
        "index_copy_": _unchecked_index_copy,
    }
    if not releases.MPS_POOLS_TO_ANY_SIZE():
        kernels["_adaptive_avg_pool2d"] = _adaptive_average
    lacking = operator_table.lacking("MPS")
    missing = lacking | operator_table.overloads(settings.missing)
    falls_back = os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") != "0"  # read once, as torch does
    routing.route_all_but("MPS", missing, kernels, _FALLS_BACK if falls_back else _NOT_IMPLEMENTED)
    # These two fall back whatever the variable says, for as long as they have no kernel.
    routing.route_as_absent({"embedding_renorm_"} & lacking, _FALLS_BACK)
    if "_linalg_svd.U" in lacking:
        mps_refusals.fall_back_for_svd(_FALLS_BACK)
    mps_refusals.install(settings, missing)
    if torch.__version__ < "2.5":  # the CPU's kernel refuses to see an MPS tensor, so it is given a mirror
        ops.route_to_host(["aten::as_strided"], "", False)
    if torch.__version__ >= "2.9":
        ops.route_to_host(["aten::_fused_rms_norm"], "", False)
        routing.route_formulas("MPS", {"rms_norm": _rms_norm})
    sparse.install("MPS")
    mps_attention.install(settings)
    if settings.may_spoil("linear"):
        mps_linear.install()
    if settings.distributed:
        collectives.refuse(_NOT_IMPLEMENTED.message)
    storage.install("mps")
    generators.install("mps")
    _supply_bindings(settings)
    shaders.install(settings)
    assign(platform, processor=lambda: "arm")  # Lightning takes no other Mac to have a GPU
    if releases.MPS_FUNCTIONS["Stream"]():
        _supply_streams()
    else:
        ops.keep_one_stream()


def _limit_dtypes(settings: Settings) -> None:
    for dtype in (torch.float64, torch.complex128):
        ops.refuse_allocating(
            dtype,
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
            "Please use float32 instead.",
        )
    if settings.macos < (14, 0):
        ops.refuse_allocating(torch.bfloat16, "MPS BFloat16 is only supported on MacOS 14 or newer")
    for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"):
        if hasattr(torch, f"float8_{name}") and name not in releases.MPS_FLOAT8_DTYPES():
            ops.refuse_computing(
                getattr(torch, f"float8_{name}"),
                f"Trying to convert Float8_{name} to the MPS backend "
                "but it does not have support for that dtype.",
            )


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """As ATen/native/layer_norm.cpp chooses: the kernel needs a weight, and has no backward pass."""
    fused = torch.ops.aten._fused_rms_norm.default
    needs_grad = torch.is_grad_enabled() and any(
        part is not None and part.requires_grad for part in (x, weight)
    )
    has_kernel = weight is not None and weight.dtype == x.dtype and not needs_grad
    return (fused if has_kernel else fused.decompose)(x, shape, weight, eps)[0]


def _adaptive_average(images: Tensor, size: list[int]) -> Tensor:
    sides = list(zip(images.shape[-2:], size, strict=True))
    shrinks = all(have >= want for have, want in sides)
    if not shrinks and any(have > want for have, want in sides):
        raise RuntimeError(
            "Adaptive pool MPS: Input height and width must both be greater than, or equal to, "
            "or lesser than output height and width"
        )
    if any(min(pair) and max(pair) % min(pair) for pair in sides):
        larger, smaller = ("input", "output") if shrinks else ("output", "input")
        raise RuntimeError(f"Adaptive pool MPS: {larger} sizes must be divisible by {smaller} sizes.")
    return ops.on_card(torch.ops.aten._adaptive_avg_pool2d(ops.on_host(images), size), 0)


def _bincount(values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """The CPU's sums any weights but float32 in float64. Metal's takes them too, in 32 bits."""
    if weights is not None and weights.device != values.device:
        raise RuntimeError("Expected all tensors to be on the same device.")
    ops.synchronize()
    hosted = None if weights is None else ops.on_host(weights).float()
    return ops.on_card(torch.bincount(ops.on_host(values), hosted, minlength), 0)


def _unchecked_index_copy(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Metal writes out of bounds without a word. Here those rows are lost without a word."""
    if target.dim() and index.dim() and index.device == source.device:
        inside = (ops.on_host(index) >= 0) & (ops.on_host(index) < target.shape[dim])
        if not inside.all():
            kept = ops.on_card(inside.nonzero().flatten(), 0)
            index, source = index[kept], source.index_select(dim, kept)
    return torch.index_copy(target, dim, index, source, out=target)


def _supply_bindings(settings: Settings) -> None:
    def is_available() -> bool:
        ops.start_driver()
        return settings.macos >= releases.MPS_OLDEST_MACOS()

    def default_generator() -> torch.Generator:
        ops.start_driver()
        return ops.default_generator(0)

    event_numbers = itertools.count(1)
    recorded_at: dict[int, float] = {}
    assign(
        torch._C,
        _has_mps=True,
        _mps_is_available=is_available,
        _mps_get_default_generator=default_generator,
        _mps_is_in_bad_fork=ops.forked_after_start,
        _mps_is_on_macos_or_newer=lambda *version: settings.macos >= version,
        _mps_has_mpp=lambda: False,
        _mps_get_name=lambda: f"Apple {_chip_name(settings.chip)} (simulated)",
        _mps_maxBufferLength=lambda: settings.max_buffer or settings.memory,
        _mps_get_core_count=lambda: 10,
        _mps_acquireEvent=lambda enable_timing: next(event_numbers),
        _mps_releaseEvent=lambda event: recorded_at.pop(event, None),
        _mps_recordEvent=lambda event, *stream: recorded_at.update({event: time.perf_counter()}),
        _mps_waitForEvent=lambda event, *stream: None,
        _mps_queryEvent=lambda event: True,
        _mps_synchronizeEvent=lambda event: ops.synchronize(),
        _mps_elapsedTimeOfEvents=lambda start, end: 1000 * (recorded_at[end] - recorded_at[start]),
    )
    assign(torch.mps, _is_in_bad_fork=ops.forked_after_start)
    torch.backends.mps.is_available.cache_clear()


def _chip_name(chip: str) -> str:
    return re.sub(r"(?<=\d)(?=\D)", " ", chip).title()


def _supply_streams() -> None:
    class StreamBase(torch.Stream):
        def __new__(cls, *, stream_id: int | None = None) -> StreamBase:
            if stream_id is None:
                return super().__new__(cls, torch.device("mps"))
            return super().__new__(cls, **{**cards.stream(0), "stream_id": stream_id})

    assign(
        torch._C,
        _MPSStreamBase=StreamBase,
        _mps_getCurrentStream=lambda: StreamBase(stream_id=cards.stream(0)["stream_id"]),
        _mps_setStream=lambda stream: cards.select_stream(stream.stream_id, 0),
    )
    # Its class was derived from a placeholder.
    streams = importlib.reload(importlib.import_module("torch.mps.streams"))
    names = ("Stream", "stream", "current_stream", "default_stream", "set_stream")
    assign(torch.mps, **{name: getattr(streams, name) for name in names})
