"""Run on a simulated device by test_memory.py: what packed weights must not change."""

import copy
import io

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_anydevice
from anydevice_conformance.suites.fixes import _checkpoints, _tiny
from anydevice_conformance.suites.fixes.conftest import fresh_accelerate  # noqa: F401

DEVICE = hf_anydevice.device()
TOKENS = _tiny.tokens(2)


@pytest.fixture(autouse=True)
def small_models_stay_packed(monkeypatch):
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "1")


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance, check_device=False)


def logits(model):
    return model(TOKENS.to(model.device)).logits.detach().float()


def is_packed(model):
    return any(getattr(weight, "held_bytes", weight.nbytes) < weight.nbytes for weight in model.parameters())


def in_inference_mode(model, _):
    with torch.inference_mode():
        return model.generate(TOKENS.to(model.device), max_new_tokens=3, do_sample=False)


def with_each_kind_of_experts(model, _):
    results = []
    for kind in ("eager", "batched_mm", "grouped_mm") if "Llama" not in type(model).__name__ else ():
        model.set_experts_implementation(kind)
        results.append(logits(model))
    return results


def copied_and_converted(model, _):
    return logits(copy.deepcopy(model).cpu().bfloat16().to(model.device).float())


def pickled(model, _):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def compiled(model, _):
    torch._dynamo.reset_code_caches()
    with torch.no_grad():
        return torch.compile(model, backend="aot_eager", fullgraph="Llama" in type(model).__name__)(
            TOKENS.to(model.device)
        ).logits


def with_lora(model):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted(TOKENS.to(model.device), labels=TOKENS.to(model.device)).loss.backward()
    return adapted


def adapter_gradients(model, _):
    return [weight.grad for weight in with_lora(model).parameters() if weight.requires_grad]


def merged(model, _):
    return logits(with_lora(model).merge_and_unload())


def trained(model, folder):
    _tiny.trainer(model, model.device, folder, optim="adamw_torch_fused").train()
    return logits(model)


def saved(model, folder):
    model.save_pretrained(folder / "again")
    return logits(AutoModelForCausalLM.from_pretrained(folder / "again"))


def edited(model, _):
    *_, first, second = (
        weight for name, weight in model.named_parameters() if name.endswith(("proj", "proj.weight"))
    )
    with torch.no_grad():
        first.transpose(0, 1)[1:9].zero_()
    second.data = second.data * 2
    return logits(model)


READING = [
    in_inference_mode,
    with_each_kind_of_experts,
    copied_and_converted,
    pickled,
    adapter_gradients,
]


@pytest.mark.parametrize("use", [*READING, compiled, merged, trained, saved, edited])
@pytest.mark.parametrize("save", [_checkpoints.fp8, _checkpoints.fp8_experts, _checkpoints.mxfp4])
def test_packed_weights_behave_as_expanded_ones(save, use, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save(tmp_path)).to(DEVICE)
    assert is_packed(model)
    assert_close(use(model, tmp_path), use(_checkpoints.expanded(tmp_path), tmp_path))
    assert is_packed(model) or use not in READING


@pytest.mark.parametrize("save", [_checkpoints.fp8, _checkpoints.mxfp4])
def test_weights_are_expanded_if_they_fit_or_the_user_says_so(save, tmp_path, monkeypatch):
    assert not is_packed(_checkpoints.expanded(save(tmp_path)))
    assert not is_packed(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"))
    monkeypatch.delenv("HF_ANYDEVICE_PACKED")
    assert not is_packed(AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE))


def test_packed_weights_can_be_offloaded_or_stay_on_the_cpu(tmp_path):
    expected = logits(_checkpoints.expanded(_checkpoints.fp8(tmp_path)))
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], DEVICE.type)
    places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path, **options)), expected)
    assert_close(logits(model := AutoModelForCausalLM.from_pretrained(tmp_path)), expected)
    assert not is_packed(model)


@pytest.mark.parametrize("save", [_checkpoints.fp8, _checkpoints.mxfp4])
def test_a_device_map_counts_the_packed_size(save, tmp_path):
    expanded = _checkpoints.expanded(save(tmp_path)).get_memory_footprint()
    room = {"mps" if DEVICE.type == "mps" else 0: int(0.9 * expanded), "cpu": 2**30}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto", max_memory=room)
    assert {weight.device.type for weight in model.parameters()} == {DEVICE.type}
