"""Run on a simulated Radeon by test_ladder.py: models decode through the ladder and Triton's interpreter."""

import json
import shutil

import platformdirs
import pytest
import torch
import transformers

from anydevice_conformance.suites.fixes import _quantizers, _tiny
from hf_anydevice import _messages
from hf_anydevice.backends import probes
from hf_anydevice.diagnose.kernels import FORMATS, Noise
from hf_anydevice.kernels import ladder
from hf_anydevice.kernels import triton as kernels
from hf_anydevice.memory.packed import bands

PROMPT = _tiny.tokens(1, 10)
VERDICTS = platformdirs.user_cache_path("hf-anydevice") / "kernels"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MIXTURE = {"num_experts_per_tok": 2, "num_experts": 2, "moe_intermediate_size": 32}


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """For each launch: its kernel, the card of its results, and the current card."""

    def launch(kernel, grid, tiling, results, *arguments, original=kernels._launch):
        seen.append((kernel.__name__, results.device.index, torch.cuda.current_device()))
        original(kernel, grid, tiling, results, *arguments)

    seen = []
    monkeypatch.setattr(kernels, "_launch", launch)
    monkeypatch.setattr(probes, "runs_triton", lambda _: True)  # the interpreter has no driver to ask
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "1")
    shutil.rmtree(VERDICTS, ignore_errors=True)
    for known in (ladder.chosen, ladder._faults, _messages._said):
        known.clear()
    return seen


def packed_and_whole(quantize, folder, card=0, kind="llama", **settings):
    torch.manual_seed(0)
    settings |= {"vocab_size": _tiny.VOCABULARY, "num_hidden_layers": 1, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    whole = transformers.AutoModelForCausalLM.from_config(config).eval()
    folder = quantize(whole, folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=f"cuda:{card}"), whole


def assert_same_text(*models):
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = (one.generate(PROMPT.to(one.device), **options) for one in models)
    assert got.sequences.tolist() == wanted.sequences.tolist()
    torch.testing.assert_close(got.logits, wanted.logits, rtol=1e-3, atol=1e-4, check_device=False)


def stored_verdicts():
    files = [json.loads(path.read_text()) for path in VERDICTS.glob("*.json")]
    return {verdict for file in files for verdict in file["verdicts"].values()}


def notices(caplog):
    return [message for message in caplog.messages if "kernel" in message]


@pytest.mark.parametrize(
    ("quantize", "settings", "matrices"),
    [
        (_quantizers.gptq, {"attention_bias": True}, 7),
        (_quantizers.mlx, {"kind": "qwen3_moe", **MIXTURE}, 10),
    ],
    ids=["gptq", "mlx-mixture"],
)
def test_a_token_takes_one_launch_for_each_matrix(tmp_path, launches, caplog, quantize, settings, matrices):
    model, whole = packed_and_whole(quantize, tmp_path, **settings)
    assert_same_text(model, whole)
    assert {name for name, *_ in launches} == {"product", "expand"}
    launches.clear()
    with torch.no_grad():
        model(PROMPT[:, :1].cuda())
    assert len(launches) == matrices
    assert stored_verdicts() == {"right"} and not notices(caplog)


def test_the_operator_has_a_derivative_on_a_card_that_is_not_current(tmp_path, launches):
    results, given = [], torch.randn(2, 32)
    for model in packed_and_whole(_quantizers.awq, tmp_path, card=1):
        inputs = given.to(model.device, copy=True).requires_grad_()
        outputs = model.model.layers[0].mlp.up_proj(inputs)
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4, check_device=False)
    assert {("product", 1, 1), ("expand", 1, 1)} <= set(launches)
    assert launches.count(("product", 1, 1)) == 3, "two in the trial, and the model's own"


def test_a_wrong_kernel_is_dropped_with_one_notice(tmp_path, monkeypatch, caplog):
    plan = kernels.plan
    monkeypatch.setattr(kernels, "plan", lambda *matrix: plan(*matrix)._replace(zero=0))
    assert_same_text(*packed_and_whole(_quantizers.gptq, tmp_path))
    [notice] = notices(caplog)
    assert "Triton kernel for GPTQ weights gives wrong numbers" in notice and stored_verdicts() == {"wrong"}


def test_codes_that_start_within_a_word_are_left_to_plain_torch(launches):
    form, parts = FORMATS["MXFP4"](Noise(), 4, 128)
    inputs, there = torch.randn(1, 128), {role: part.cuda() for role, part in parts.items()}
    assert bands.Band(form, there, 2**20, "kind").by_kernel(inputs.cuda(), None, None) is not None
    launches.clear()
    there["codes"] = torch.nn.functional.pad(there["codes"].flatten(), (1, 0))[1:].view(4, 64)
    found = bands.Band(form, there, 2**20, "kind").product(inputs.cuda(), None, None)
    torch.testing.assert_close(found.cpu(), inputs @ form.expand(parts, slice(0, 4)).T)
    assert not launches
