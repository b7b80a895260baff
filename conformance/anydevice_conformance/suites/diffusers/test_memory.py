"""The ways to make a model smaller or quicker."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch

from .._agreement import CPU, assert_agrees
from . import _small

_FAMILIES = ["FluxTransformer2DModel", "WanTransformer3DModel", "UNet2DConditionModel"]
pytestmark = pytest.mark.parametrize("name", _FAMILIES)


@pytest.mark.parametrize("storage", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("moves_first", [True, False])
@torch.no_grad()
def test_layerwise_casting(name: str, storage: torch.dtype, moves_first: bool, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        model = _small.model(name).to(device if moves_first else CPU)
        model.enable_layerwise_casting(storage_dtype=storage, compute_dtype=torch.float32)
        outputs = [_small.call(model.to(device), device) for _ in range(2)]
        return outputs, sum(weight.dtype == storage for weight in model.parameters())

    assert_agrees(program, device)


@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("use_stream", [False, True])
@torch.no_grad()
def test_group_offloading(name: str, level: str, use_stream: bool, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        model = _small.model(name)
        if device != CPU:
            options = {"use_stream": use_stream, "record_stream": use_stream, "non_blocking": True}
            model.enable_group_offload(device, offload_type=level, num_blocks_per_group=1, **options)
        return [_small.call(model, device) for _ in range(2)]

    assert_agrees(program, device)


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_bitsandbytes(name: str, bits: int, device: torch.device, tmp_path: Path) -> None:
    pytest.importorskip("bitsandbytes")
    if device == CPU:
        pytest.skip("diffusers quantizes only for an accelerator")
    plain = _small.model(name)
    plain.save_pretrained(tmp_path)
    settings = _small.named("BitsAndBytesConfig")(**{f"load_in_{bits}bit": True})
    model = type(plain).from_pretrained(tmp_path, quantization_config=settings, torch_dtype=torch.float32)
    assert model.device.type == device.type
    assert any(not weight.is_floating_point() for weight in model.parameters())
    expected = _small.call(plain, CPU)
    assert (_small.call(model, device).cpu() - expected).norm() < {4: 0.3, 8: 0.03}[bits] * expected.norm()


def test_lora_with_checkpointing(name: str, device: torch.device) -> None:
    peft = pytest.importorskip("peft")

    def program(device: torch.device) -> Any:
        model = _small.model(name).train()
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
        model.enable_gradient_checkpointing()
        _small.call(model.to(device), device).square().sum().backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    assert_agrees(program, device)


@pytest.mark.parametrize("backend", ["flash", "flash_varlen"])
@torch.no_grad()
def test_flash_attention(name: str, backend: str, device: torch.device) -> None:
    if device == CPU:
        pytest.skip("is about an accelerator")
    model = _small.model(name)
    expected = _small.call(model, CPU)
    dtype = torch.float16 if importlib.util.find_spec("flash_attn") else torch.float32
    try:
        model.to(device, dtype).set_attention_backend(backend)
        output = _small.call(model, device, dtype)
    finally:
        model.set_attention_backend("native")
    assert (output.cpu() - expected).norm() < 0.03 * expected.norm()
