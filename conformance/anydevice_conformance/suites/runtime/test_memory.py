"""What a runtime says about its memory, and how it runs out. Nothing here really fills a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest
import torch

from anydevice_simulator import releases

_MIB = 2**20


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
def test_the_allocated_figure_follows_live_tensors(device: torch.device, runtime: Any) -> None:
    allocated = runtime.current_allocated_memory if device.type == "mps" else runtime.memory_allocated
    before = allocated()
    block = torch.empty(8 * _MIB, dtype=torch.uint8, device=device)
    held = allocated()
    del block
    assert held - before >= 8 * _MIB
    assert held - allocated() >= 8 * _MIB


@pytest.mark.of("mps", "rocm", "mlu")
def test_freed_memory_stays_cached_until_the_cache_is_emptied(device: torch.device, runtime: Any) -> None:
    reserved = runtime.driver_allocated_memory if device.type == "mps" else runtime.memory_reserved
    runtime.empty_cache()
    torch.empty(64 * _MIB, dtype=torch.uint8, device=device)
    cached = reserved()
    runtime.empty_cache()
    assert cached - reserved() >= 64 * _MIB


@pytest.mark.of("mps", "rocm", "mlu")
def test_a_peak_is_kept(device: torch.device, runtime: Any) -> None:
    if device.type == "mps" and not releases.MPS_KEEPS_PEAK():
        pytest.skip("this torch keeps no peak for MPS")
    figures = torch.accelerator if device.type == "mps" else runtime
    figures.reset_peak_memory_stats()
    torch.empty(8 * _MIB, dtype=torch.uint8, device=device)
    assert figures.max_memory_allocated() - figures.memory_allocated() >= 8 * _MIB


@pytest.mark.of("rocm", "mlu")
def test_running_out_raises_the_usual_class_with_its_own_words(device: torch.device, runtime: Any) -> None:
    words = r"MLU out of memory\." if device.type == "mlu" else r"(HIP|CUDA) out of memory\."
    with pytest.raises(torch.cuda.OutOfMemoryError, match=words):
        torch.empty(2 * runtime.mem_get_info()[1], dtype=torch.uint8, device=device)


@pytest.mark.of("mps")
def test_one_huge_buffer_is_a_plain_runtime_error(device: torch.device) -> None:
    with pytest.raises(RuntimeError, match="Invalid buffer size") as raised:
        torch.empty(2**45, dtype=torch.uint8, device=device)
    assert raised.type is RuntimeError


@pytest.mark.of("mps")
@pytest.mark.skipif(not releases.MPS_FUNCTIONS["recommended_max_memory"](), reason="no limit can be sized")
def test_running_out_is_a_plain_runtime_error(in_new_process: Callable[..., str]) -> None:
    error = in_new_process("""
        torch.mps.set_per_process_memory_fraction(2**26 / torch.mps.recommended_max_memory())
        try:
            torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
        except Exception as error:
            print(type(error).__name__, error)
    """)
    assert error.startswith("RuntimeError MPS backend out of memory")


@pytest.mark.of("vulkan")
def test_the_memory_calls_of_torch_accelerator_raise(device: torch.device) -> None:
    with pytest.raises(RuntimeError, match="not a DeviceAllocator"):
        torch.accelerator.memory_allocated()
