"""4-bit and 8-bit models and optimizers, against bitsandbytes on the CPU."""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

from . import _tiny

_CPU = torch.device("cpu")
_FORMATS: dict[str, dict[str, Any]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture
def bitsandbytes(device: torch.device) -> Any:
    _tiny.needs_accelerator(device)
    return pytest.importorskip("bitsandbytes", minversion="0.50")


@pytest.fixture(autouse=True)
def needs_float16_for_8bit(request: Any, device: torch.device) -> None:
    if "int8" in request.node.name and not _has_float16(device):
        pytest.skip("the device has no float16")


@pytest.fixture(autouse=True)
def spares_stock_the_compiler(request: Any) -> Iterator[None]:
    """Stock retries a failed compile at every call. One check shows that, and the rest need not wait."""
    import torch._dynamo

    is_that_check = any("bitsandbytes-uncompiled" in mark.args for mark in request.node.iter_markers("fix"))
    is_spared = os.environ.get("HF_ANYDEVICE") == "0" and not is_that_check
    with torch._dynamo.config.patch(disable=True) if is_spared else contextlib.nullcontext():
        yield


def _has_float16(device: torch.device) -> bool:
    try:
        return torch.ones(1, dtype=torch.float16, device=device).abs().item() == 1
    except RuntimeError:
        return False


def _load(folder: Path, kind: str, **options: Any) -> Any:
    _tiny.llama(hidden_size=64, intermediate_size=128, initializer_range=0.1).save_pretrained(folder / "base")
    config = transformers.BitsAndBytesConfig(**_FORMATS[kind])
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", quantization_config=config, **options
    )


def _logits(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(_tiny.tokens(2).to(model.device)).logits.float().cpu()


def _assert_near(got: torch.Tensor, expected: torch.Tensor, share: float = 0.03) -> None:
    """A value that falls between two codes may take either."""
    assert (got - expected).norm() < share * expected.norm()


def _with_lora(model: Any) -> Any:
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(
        model, gradient_checkpointing_kwargs={"use_reentrant": False}
    )
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    )
    generator = torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) / 8)
    return model


@pytest.mark.fix("quantized-load-device", fails_with=r"assert {device\(type='cpu'\)} ==")
@pytest.mark.fix("bitsandbytes-without-binary", fails_with="RuntimeError: .*conversion of the weights")
@pytest.mark.parametrize("kind", _FORMATS)
def test_a_model_loads_generates_and_loads_again(
    device: torch.device, tmp_path: Path, bitsandbytes: Any, kind: str
) -> None:
    model, expected = _load(tmp_path, kind), _load(tmp_path, kind, device_map="cpu")
    assert {weight.device for weight in model.parameters()} == {device}
    _assert_near(_logits(model), _logits(expected))
    assert model.generate(_tiny.tokens(1).to(device), min_new_tokens=3, max_new_tokens=3).shape == (1, 11)
    model.save_pretrained(tmp_path / "quantized")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "quantized")
    assert again.device == device
    _assert_near(_logits(again), _logits(model), 1e-3)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_script_that_counts_on_the_cpu_still_runs(
    device: torch.device, tmp_path: Path, bitsandbytes: Any, kind: str
) -> None:
    if device.type == "cuda":
        pytest.skip("transformers itself chooses this device")
    model, expected, tokens = _load(tmp_path, kind), _load(tmp_path, kind, device_map="cpu"), _tiny.tokens(2)
    place = model.device
    with torch.no_grad():
        _assert_near(model(tokens).logits, _logits(expected))
        embedded = model.get_input_embeddings()(tokens)
        _assert_near(model(inputs_embeds=embedded).logits, _logits(expected))
        _assert_near(model.model(tokens)[0], expected.model(tokens)[0])
    for prompt in ({"input_ids": tokens}, {"inputs_embeds": embedded}):
        assert model.generate(**prompt, max_new_tokens=2).device == _CPU
    assert b"hf_anydevice" not in pickle.dumps(model)
    loss = _with_lora(model)(tokens, labels=tokens).loss
    loss.backward()
    assert (loss.device, model.device) == (_CPU, place)


@pytest.mark.fix("quantized-load-device")
@pytest.mark.fix("quantized-load-refusal")
def test_8_bits_without_float16_are_refused_or_announced(
    device: torch.device, tmp_path: Path, bitsandbytes: Any, caplog: Any
) -> None:
    if _has_float16(device):
        pytest.skip("the device has float16")
    with pytest.raises(RuntimeError, match="load_in_4bit"):
        _load(tmp_path, "int8", device_map=device)
    assert _load(tmp_path, "int8").device == _CPU and "onto the CPU" in caplog.text


@pytest.mark.fix("bitsandbytes-8bit-moves", fails_with=r"assert device\(type='cpu'\) ==")
def test_an_8bit_model_moves_before_and_after_use(
    device: torch.device, tmp_path: Path, bitsandbytes: Any
) -> None:
    model = torch.nn.Module.to(_load(tmp_path, "int8", device_map="cpu"), device)
    assert model.model.layers[0].mlp.up_proj.weight.SCB.device == device
    if _has_float16(device):
        _assert_near(_logits(model), _logits(torch.nn.Module.to(model, _CPU)))


@pytest.mark.fix("quantized-load-device")
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_qlora_trains_resumes_and_merges(
    device: torch.device, tmp_path: Path, bitsandbytes: Any, kind: str
) -> None:
    def tuned(place: torch.device, folder: str, resume: Path | None = None) -> Any:
        model = _with_lora(_load(tmp_path, kind, device_map="cpu" if place == _CPU else None))
        settings = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "steps", "save_steps": 2}
        trainer = _tiny.trainer(model, place, tmp_path / folder, optim="paged_adamw_8bit", **settings)
        trainer.train(resume and str(resume))
        return model

    model, expected = tuned(device, "whole"), tuned(_CPU, "cpu")
    # This merge comes first. On a CPU with AVX512-BF16, bitsandbytes rearranges 4-bit weights in the first
    # forward pass without gradients, and a later merge misreads them.
    expected_merged = copy.deepcopy(expected).merge_and_unload()
    _assert_near(_logits(model), _logits(expected), 0.1)
    _assert_near(_logits(tuned(device, "resumed", tmp_path / "whole/checkpoint-2")), _logits(model), 1e-3)
    merged = model.merge_and_unload()
    assert merged.device == device
    _assert_near(_logits(merged), _logits(expected_merged), 0.15)


@pytest.mark.fix("bitsandbytes-kernels", fails_with="NotImplementedError: .*optimizer_update")
@pytest.mark.fix("bitsandbytes-without-binary", fails_with="RuntimeError: .*ROCm SETUP ERROR")
@pytest.mark.parametrize(
    "name", ["AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "PagedLion8bit", "RMSprop8bit", "AdEMAMix8bit"]
)
def test_an_optimizers_state_moves_to_and_from_the_cpu(
    device: torch.device, tmp_path: Path, bitsandbytes: Any, name: str, capfd: Any, recwarn: Any
) -> None:
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(4, 2**21 + 1000, generator=generator)  # more than is updated at a time

    def moved_by(*places: torch.device) -> torch.Tensor:
        values, path = start, tmp_path / "state.pt"
        for step, (place, gradient) in enumerate(zip(places, gradients, strict=True)):
            weight = torch.nn.Parameter(values.to(place, copy=True))
            optimizer = getattr(bitsandbytes.optim, name)([weight], lr=0.01)
            if step:
                optimizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
            weight.grad = gradient.to(place, copy=True)
            optimizer.step()
            torch.save(optimizer.state_dict(), path)
            values = weight.detach().cpu()
        return values - start

    _assert_near(moved_by(device, _CPU, device), moved_by(_CPU, _CPU, _CPU), 0.01)
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert "optimizer_update" not in said  # a fallback to the CPU names the operator


@pytest.mark.fix("bitsandbytes-kernels")
def test_an_8bit_optimizer_needs_no_bucketize_on_mlu(device: torch.device, bitsandbytes: Any) -> None:
    if device.type != "mlu":
        pytest.skip("only torch_mlu is known to lack bucketize")
    gradient = torch.randn(5000, generator=torch.Generator().manual_seed(0))

    def state_on(place: torch.device) -> torch.Tensor:
        weight = torch.nn.Parameter(torch.zeros(5000, device=place))
        weight.grad = gradient.to(place, copy=True)
        optimizer = bitsandbytes.optim.Adam8bit([weight])
        optimizer.step()
        return optimizer.state[weight]["state1"].cpu()

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        codes = state_on(device)
    assert "aten::bucketize" not in {event.name for event in profile.events()}, "the state went to the CPU"
    code = bitsandbytes.functional.create_dynamic_map()
    blocks = (0.1 * gradient).split(256)
    nearest = torch.cat([((part / part.abs().max())[:, None] - code).abs().argmin(1) for part in blocks])
    assert (codes != nearest).sum() <= 2  # a value midway between two codes may take either


@pytest.mark.fix("bitsandbytes-uncompiled", fails_with=r"assert \d+ == \d+.* = len\(")
def test_a_layer_does_not_try_the_compiler_at_every_call(device: torch.device, bitsandbytes: Any) -> None:
    attempts: list[None] = []

    def counting(*graph_and_inputs: Any) -> Any:
        attempts.append(None)
        return torch._dynamo.lookup_backend("inductor")(*graph_and_inputs)

    layer = bitsandbytes.nn.Linear4bit(2048, 1100, quant_type="nf4")
    on_cpu, inputs = copy.deepcopy(layer).to("cpu"), torch.randn(2, 2048)
    layer = layer.to(device)
    torch._dynamo.reset_code_caches()  # what earlier checks compiled would serve this call
    with torch.compiler.set_stance(force_backend=counting):
        layer(inputs.to(device))
        at_first = len(attempts)
        result = layer(inputs.to(device))
    assert len(attempts) == at_first
    _assert_near(result.detach().cpu(), on_cpu(inputs).detach())


@pytest.mark.fix("bitsandbytes-decoding", fails_with="the weight is expanded")
def test_on_request_a_token_expands_no_nf4_weight(
    device: torch.device, bitsandbytes: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    if device.type != "mps" or not hasattr(torch.mps, "compile_shader"):
        pytest.skip("only a Mac is sure to have a compiler for kernels")
    layer = bitsandbytes.nn.Linear4bit(128, 32, quant_type="nf4").to(device).requires_grad_(False)
    inputs = torch.randn(1, 1, 128).to(device)
    monkeypatch.delenv("HF_ANYDEVICE_KERNELS", raising=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as unasked:
        expected = layer(inputs)
    assert "bitsandbytes::gemm_4bit" in {event.name for event in unasked.events()}
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "1")
    torch.testing.assert_close(layer(inputs), expected, rtol=1e-4, atol=1e-5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(inputs)
    assert "aten::linear" not in {event.name for event in profile.events()}, "the weight is expanded"
