"""Checkpoints in FP8, MXFP4 and formats that cannot be served."""

from __future__ import annotations

import gc
import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from . import _checkpoints, _tiny


def _bytes_on(device: torch.device) -> int:
    """Not every runtime has a figure."""
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter))
    storages = [one.untyped_storage() for one in tensors if one.device == device and not one.is_sparse]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    "save",
    [
        pytest.param(
            _checkpoints.fp8,
            marks=pytest.mark.fix("fp8-packed", fails_with="RuntimeError: .*conversion of the weights"),
        ),
        pytest.param(
            _checkpoints.fp8_experts,
            marks=pytest.mark.fix("fp8-packed", fails_with="RuntimeError: .*conversion of the weights"),
        ),
        pytest.param(
            _checkpoints.mxfp4, marks=pytest.mark.fix("mxfp4-packed", fails_with="assert .* < .*_bytes_on")
        ),
    ],
)
def test_a_checkpoint_keeps_its_size_and_gives_the_cpus_logits(
    device: torch.device, tmp_path: Path, save: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    _tiny.needs_accelerator(device)
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "1")
    pytest.importorskip("transformers", minversion="5.27")
    expected, before = _checkpoints.expanded(save(tmp_path)), _bytes_on(device)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    if model.is_quantized and importlib.util.find_spec("triton"):
        pytest.skip("the device has kernels for this format")
    with torch.no_grad():
        logits = model(_tiny.tokens(2).to(device)).logits.cpu()
        torch.testing.assert_close(logits, expected(_tiny.tokens(2)).logits, rtol=1e-3, atol=1e-4)
    assert _bytes_on(device) - before < 1.2 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.fix("quantized-load-refusal", fails_with="assert 'load_in_4bit=True' in ''")
def test_a_format_without_kernels_is_refused_with_a_way_out(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    pytest.importorskip("transformers", minversion="4.56")
    if importlib.util.find_spec("gptqmodel"):
        pytest.skip("gptqmodel is installed")
    _tiny.llama().save_pretrained(tmp_path)
    _checkpoints.declare(tmp_path, quant_method="gptq", bits=4)
    with pytest.raises((ImportError, RuntimeError)) as caught:
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "load_in_4bit=True" in "".join(getattr(caught.value, "__notes__", []))
