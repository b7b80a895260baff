"""How a runtime is recognised, and which functions it has and lacks."""

from __future__ import annotations

from typing import Any

import pytest
import torch

from anydevice_simulator import releases

_MPS_HAS = """
    device_count synchronize manual_seed get_rng_state set_rng_state empty_cache Event
    current_allocated_memory driver_allocated_memory set_per_process_memory_fraction
"""
_MPS_LACKS = """
    current_device set_device device _initialized manual_seed_all get_rng_state_all is_bf16_supported
    get_device_name get_device_properties memory_allocated max_memory_allocated memory_reserved mem_get_info
    reset_peak_memory_stats amp
"""
_LIKE_CUDA = """
    is_available device_count current_device set_device device _initialized synchronize Stream Event
    current_stream get_device_name get_device_properties is_bf16_supported manual_seed_all get_rng_state_all
    set_rng_state_all memory_allocated max_memory_allocated memory_reserved mem_get_info
    reset_peak_memory_stats
"""
_MLU_LACKS = "is_tf32_supported get_arch_list utilization"
_OCL_LACKS = "is_available device_count current_device get_rng_state memory_allocated get_amp_supported_dtype"
_VULKAN_LACKS = "Stream Event current_stream amp get_device_capability max_memory_reserved"


def _about(runtimes: str, names: str) -> Any:
    return pytest.param(names.split(), marks=pytest.mark.of(*runtimes.split()), id=runtimes.replace(" ", "-"))


@pytest.mark.parametrize("names", [_about("mps", _MPS_HAS), _about("rocm mlu", _LIKE_CUDA)])
def test_its_module_has_what_the_fixes_call(names: list[str], runtime: Any) -> None:
    assert [name for name in names if not hasattr(runtime, name)] == []


@pytest.mark.parametrize(
    "names",
    [
        _about("mps", _MPS_LACKS),
        _about("mlu", _MLU_LACKS),
        _about("ocl", _OCL_LACKS),
        _about("vulkan", _VULKAN_LACKS),
    ],
)
def test_its_module_lacks_what_cuda_code_expects(names: list[str], runtime: Any) -> None:
    assert [name for name in names if hasattr(runtime, name)] == []


@pytest.mark.of("mps")
@pytest.mark.parametrize("name", releases.MPS_FUNCTIONS)
def test_its_module_gains_a_name_with_its_release(name: str, runtime: Any) -> None:
    assert hasattr(runtime, name) == releases.MPS_FUNCTIONS[name]()


def test_a_tensor_carries_an_index_and_survives_the_round_trip(device: torch.device) -> None:
    values = torch.arange(6.0).view(2, 3)
    moved = values.to(device.type)
    assert moved.device.index is not None
    assert torch.equal((moved * 2).cpu(), values * 2)


@pytest.mark.skipif(not releases.HAS_ACCELERATOR_MODULE(), reason="this torch has no torch.accelerator")
def test_it_is_the_current_accelerator(device: torch.device) -> None:
    assert torch.accelerator.current_accelerator() == torch.device(device.type)


@pytest.mark.of("mps", "rocm", "mlu")
def test_mixing_it_with_the_cpu_raises(device: torch.device) -> None:
    with pytest.raises(RuntimeError):
        torch.ones(2, 2, device=device) @ torch.ones(2, 2)


@pytest.mark.of("mps", "mlu")
def test_it_does_not_answer_to_cuda() -> None:
    assert not torch.cuda.is_available()


@pytest.mark.of("mps")
def test_there_is_one_device(runtime: Any) -> None:
    assert runtime.device_count() == 1


@pytest.mark.of("mps")
@pytest.mark.skipif(not releases.MPS_LOADER_REFUSES_PINNING(), reason="this torch pins for CUDA only")
def test_a_data_loader_does_not_pin_memory() -> None:
    with pytest.warns(UserWarning, match="pin_memory"):
        next(iter(torch.utils.data.DataLoader([1.0], pin_memory=True)))  # type: ignore[arg-type]


@pytest.mark.of("rocm")
def test_only_the_version_and_the_architecture_tell_it_from_nvidia(runtime: Any) -> None:
    assert torch.version.hip
    assert torch.version.cuda is None
    assert runtime.get_device_properties(0).gcnArchName.startswith("gfx")


@pytest.mark.of("rocm")
def test_its_capability_passes_for_ampere(runtime: Any) -> None:
    assert runtime.get_device_capability()[0] >= 8


@pytest.mark.of("rocm", "mlu")
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_its_distributed_backend(device: torch.device) -> None:
    expected = {"cuda": "nccl", "mlu": "cncl"}[device.type]
    assert device.type in torch.distributed.Backend.backend_capability[expected]
    if releases.HAS_ACCELERATOR_MODULE():
        assert torch.distributed.get_default_backend_for_device(device) == expected
