"""Models with their own code, written for an NVIDIA machine."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from .._agreement import noise
from . import _remote, _tiny


def _assert_attends(package: str, top: str, call: str, device: torch.device, folder: Path) -> None:
    was_installed = importlib.util.find_spec(package) is not None
    states = noise(1, 2, 6, 8)
    expected = scaled_dot_product_attention(states, states, states, is_causal=True).transpose(1, 2)
    given = states.transpose(1, 2).to(device, torch.float16 if was_installed else torch.float32)
    output = _remote.model(folder, top, f"return {call}")(given)
    torch.testing.assert_close(output.cpu().float(), expected, rtol=1e-2, atol=1e-2)
    assert (importlib.util.find_spec(package) is not None) == was_installed


@pytest.mark.fix("flash-attention-remote-code", fails_with="ImportError: .*flash_attn")
def test_remote_code_can_import_flash_attn(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    top = "from flash_attn import flash_attn_func"
    _assert_attends("flash_attn", top, "flash_attn_func(x, x, x, causal=True)", device, tmp_path)


@pytest.mark.fix("remote-code-imports", fails_with="ImportError: .*triton, xformers")
def test_remote_code_can_import_xformers_and_triton(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    call = "xops.memory_efficient_attention(x, x, x, xops.LowerTriangularMask())"
    _assert_attends("xformers", "import triton\nimport xformers.ops as xops", call, device, tmp_path)


@pytest.mark.fix("remote-code-redirect", fails_with="Torch not compiled with CUDA")
def test_remote_code_that_insists_on_cuda_gets_the_device(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    forward = """
        with torch.cuda.stream(torch.cuda.default_stream(self.device)):
            x = x.cuda() + torch.ones(3, device="cuda")
        return x * self.scale
    """
    output = _remote.model(tmp_path, forward=forward).to(device)(torch.arange(3.0))
    assert output.device == device
    assert output.tolist() == [1, 2, 3]
    assert output.is_cuda == (device.type == "cuda")


@pytest.mark.fix("remote-code-float64-buffers", fails_with="TypeError: .*MPS Tensor to float64")
def test_remote_code_with_a_float64_buffer_can_be_moved(device: torch.device, tmp_path: Path) -> None:
    model = _remote.model(tmp_path, forward="return self.table")
    model.register_buffer("table", torch.tensor([0.5, 3], dtype=torch.float64))
    table = model.to(device)(None)
    assert (table.device, table.tolist()) == (device, [0.5, 3])
