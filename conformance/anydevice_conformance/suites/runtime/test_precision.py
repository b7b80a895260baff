"""float64, autocast, loss scaling and TF32."""

from __future__ import annotations

from typing import Any

import pytest
import torch

from anydevice_simulator import releases

_NEEDS_FLOAT64 = 1 + 2**-40


def _skip_on_mps_without(operator: str, device: torch.device) -> None:
    if device.type == "mps" and not releases.MPS_OPERATORS[operator]():
        pytest.skip(f"this torch has no {operator} for MPS")


def _skip_on_mps_without_autocast(dtype: torch.dtype, device: torch.device) -> None:
    if device.type == "mps" and str(dtype).removeprefix("torch.") not in releases.MPS_AUTOCAST_DTYPES():
        pytest.skip(f"this torch has no autocast to {dtype} for MPS")


@pytest.mark.of("mps")
def test_float64_is_a_type_error(device: torch.device) -> None:
    with pytest.raises(TypeError, match="doesn't support float64"):
        torch.ones(1, dtype=torch.float64).to(device)
    with pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=device).double()


@pytest.mark.of("rocm", "mlu")
def test_float64_is_true_except_on_mlu(device: torch.device) -> None:
    result = torch.tensor([_NEEDS_FLOAT64], dtype=torch.float64).to(device) * 1
    assert result.dtype == torch.float64
    assert result.item() == (1 if device.type == "mlu" else _NEEDS_FLOAT64)


@pytest.mark.of("mps", "rocm", "mlu")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_lowers_a_matmul_and_the_switch_of_the_cpu_does_not_stop_it(
    dtype: torch.dtype, device: torch.device
) -> None:
    if (
        device.type == "mlu"
        and dtype == torch.bfloat16
        and not torch.get_device_module(device).is_bf16_supported()
    ):
        pytest.skip("this card has no bfloat16")
    _skip_on_mps_without_autocast(dtype, device)
    square = torch.ones(4, 4, device=device)
    with torch.autocast(device.type, dtype), torch.autocast("cpu", enabled=False):
        assert (square @ square).dtype == dtype


@pytest.mark.of("mps", "rocm", "mlu")
def test_autocast_defaults_to_float16(device: torch.device) -> None:
    _skip_on_mps_without_autocast(torch.float16, device)
    assert torch.get_autocast_dtype(device.type) == torch.float16


@pytest.mark.of("mps", "rocm", "mlu", "vulkan")
def test_the_loss_scaler_skips_a_step_that_overflows(device: torch.device) -> None:
    _skip_on_mps_without("_amp_update_scale_", device)
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler(device.type, init_scale=8)
    scaler.scale((weight * float("inf")).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([1, 1], 4)


@pytest.mark.of("mps", "rocm", "mlu")
def test_fused_adamw_steps(device: torch.device) -> None:
    _skip_on_mps_without("_fused_adamw_", device)
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    weight.sum().backward()
    torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=True).step()
    assert weight.tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


@pytest.mark.of("rocm")
def test_every_card_claims_bfloat16(runtime: Any) -> None:
    assert runtime.is_bf16_supported(including_emulation=False)


@pytest.mark.of("rocm")
@pytest.mark.skipif(not releases.ROCM_ANSWERS_ON_TF32(), reason="this torch has no is_tf32_supported")
def test_only_gfx94_and_gfx95_have_tf32(runtime: Any) -> None:
    assert runtime.is_tf32_supported() == runtime.get_device_properties(0).gcnArchName.startswith(
        ("gfx94", "gfx95")
    )


@pytest.mark.of("mlu")
def test_bfloat16_needs_capability_five(runtime: Any) -> None:
    assert runtime.is_bf16_supported() == (runtime.get_device_properties(0).major >= 5)
    with pytest.raises(TypeError):
        runtime.is_bf16_supported(including_emulation=False)


@pytest.mark.of("mlu")
def test_tf32_has_switches_of_its_own() -> None:
    backends: Any = torch.backends
    assert (backends.mlu.matmul.allow_tf32, backends.cnnl.allow_tf32) == (False, True)
