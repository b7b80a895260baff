"""Quantized checkpoints stay packed on the device, and those that cannot be served are refused."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from . import _checkpoints, _quantizers, _tiny

_SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.fixture
def packing(device: torch.device, monkeypatch: pytest.MonkeyPatch) -> None:
    """These models are so small that they would fit expanded."""
    _tiny.needs_accelerator(device)
    pytest.importorskip("transformers", minversion="5.27")
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "1")


def _assert_packed(model: Any, folder: Path) -> None:
    held = sum(one.nbytes for one in model.state_dict().values())
    adapters = sum(one.nbytes for name, one in model.named_parameters() if "lora_" in name)
    assert held - adapters < 1.1 * (folder / "model.safetensors").stat().st_size, "the weights are expanded"


def _assert_same_logits(model: Any, expected: Any) -> None:
    with torch.no_grad():
        logits = model(_tiny.tokens(2).to(model.device)).logits.cpu()
        torch.testing.assert_close(logits, expected(_tiny.tokens(2)).logits, rtol=1e-3, atol=1e-4)


@pytest.mark.fix("packed-checkpoints", fails_with="the weights are expanded")
@pytest.mark.usefixtures("packing")
@pytest.mark.parametrize("save", [_checkpoints.fp8, _checkpoints.fp8_experts, _checkpoints.mxfp4])
def test_a_checkpoint_keeps_its_size_and_gives_the_cpus_logits(
    device: torch.device, tmp_path: Path, save: Any
) -> None:
    expected = _checkpoints.expanded(save(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    if getattr(model, "is_quantized", False) and importlib.util.find_spec("triton"):
        pytest.skip("the device has kernels for this format")
    _assert_same_logits(model, expected)
    _assert_packed(model, tmp_path)


@pytest.mark.fix("packed-checkpoints", fails_with="ImportError: .*requires|ValueError: .*no `quant_method`")
@pytest.mark.usefixtures("packing")
@pytest.mark.parametrize("save", [_quantizers.mlx, _quantizers.gptq, _quantizers.awq])
def test_a_format_loads_without_its_own_package(device: torch.device, tmp_path: Path, save: Any) -> None:
    if importlib.util.find_spec("gptqmodel") and save is not _quantizers.mlx:
        pytest.skip("gptqmodel is installed")
    expected = _tiny.llama(**_SIZES).eval()
    model = AutoModelForCausalLM.from_pretrained(save(expected, tmp_path), device_map=device)
    _assert_same_logits(model, expected)
    _assert_packed(model, tmp_path)


@pytest.mark.fix("packed-checkpoints", fails_with="the weights are expanded")
@pytest.mark.usefixtures("packing")
def test_a_gguf_file_keeps_its_size(device: torch.device, tmp_path: Path) -> None:
    pytest.importorskip("gguf")
    path = _quantizers.gguf(_tiny.llama(**_SIZES), tmp_path)
    expected, model = (
        AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, device_map=place)
        for place in ("cpu", device)
    )
    _assert_same_logits(model, expected)
    assert model.get_memory_footprint() < 1.1 * path.stat().st_size, "the weights are expanded"


@pytest.mark.fix("float8-loading", fails_with="Float8_e4m3fn")
@pytest.mark.usefixtures("packing")
def test_float8_is_expanded_on_its_way_to_the_device(
    device: torch.device, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "0")
    expected = _tiny.llama(**_SIZES).eval()
    plain, scaled = _quantizers.float8(expected, tmp_path / "plain"), _checkpoints.fp8(tmp_path / "scaled")
    for folder, oracle in ((plain, expected), (scaled, _checkpoints.expanded(scaled))):
        _assert_same_logits(AutoModelForCausalLM.from_pretrained(folder, device_map=device), oracle)


@pytest.mark.fix("packed-adapters", fails_with="the weights are expanded")
@pytest.mark.usefixtures("packing")
def test_lora_trains_on_weights_that_stay_packed(device: torch.device, tmp_path: Path) -> None:
    peft = pytest.importorskip("peft", minversion="0.22")
    expected = _tiny.llama(**_SIZES)
    packed = AutoModelForCausalLM.from_pretrained(_quantizers.mlx(expected, tmp_path), device_map=device)
    gradients = []
    for model in (packed, expected):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        adapted(tokens := _tiny.tokens(2).to(model.device), labels=tokens).loss.backward()
        gradients.append([weight.grad.cpu() for weight in adapted.parameters() if weight.requires_grad])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    _assert_packed(packed, tmp_path)


@pytest.mark.fix("packed-head", fails_with="the weights are expanded")
@pytest.mark.usefixtures("packing")
def test_trl_trains_with_a_head_that_stays_packed(device: torch.device, tmp_path: Path) -> None:
    trl, peft = pytest.importorskip("trl", minversion="1.20"), pytest.importorskip("peft", minversion="0.22")
    data = pytest.importorskip("datasets").Dataset.from_dict({"input_ids": _tiny.tokens().tolist()})
    expanded = _tiny.llama(**_SIZES, vocab_size=512, tie_word_embeddings=True)
    packed = AutoModelForCausalLM.from_pretrained(_quantizers.mlx(expanded, tmp_path), device_map=device)
    settings = {"max_steps": 3, "learning_rate": 0.01, "bf16": False, "save_strategy": "no", "report_to": []}
    losses = []
    for model in (packed, expanded.to(device)):
        torch.manual_seed(0)
        options = {
            "processing_class": _tiny.tokenizer(),
            "peft_config": peft.LoraConfig(task_type="CAUSAL_LM"),
        }
        config = trl.SFTConfig(str(tmp_path), **settings)
        config._n_gpu = min(config.n_gpu, 1)  # trl refuses several cards in one process
        trainer = trl.SFTTrainer(model, config, train_dataset=data, **options)
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    _assert_packed(packed, tmp_path)


@pytest.mark.fix("quantized-load-refusal", fails_with="assert 'load_in_4bit=True' in ''")
def test_a_format_without_kernels_is_refused_with_a_way_out(device: torch.device, tmp_path: Path) -> None:
    _tiny.needs_accelerator(device)
    pytest.importorskip("transformers", minversion="4.56")
    if importlib.util.find_spec("aqlm"):
        pytest.skip("aqlm is installed")
    _tiny.llama().save_pretrained(tmp_path)
    _checkpoints.declare(tmp_path, quant_method="aqlm")
    with pytest.raises((ImportError, RuntimeError)) as caught:
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "load_in_4bit=True" in "".join(getattr(caught.value, "__notes__", []))
