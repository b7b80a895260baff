"""Run on a simulated Mac by test_ladder.py. Times are no evidence there, so a sleep decides each race."""

import copy
import json
import shutil
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import platformdirs
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.gguf import dequant
from transformers.integrations.gguf import kernels as hub

from anydevice_conformance import results
from anydevice_conformance.suites.fixes import _checkpoints, _quantizers, _tiny
from anydevice_simulator import shaders
from anydevice_simulator.native import ops
from hf_anydevice import _messages, backends, cli
from hf_anydevice.diagnose.kernels import FORMATS, Noise, mlx
from hf_anydevice.diagnose.verifier.session import checking_every_call
from hf_anydevice.kernels import ladder, metal
from hf_anydevice.memory.packed import bands, layers
from hf_anydevice.memory.packed.product import linear

sys.path.insert(0, str(Path(__file__).parents[1] / "quantized"))
import gguf_files

DEVICE = torch.device("mps")
PROMPT = _tiny.tokens(2)
VERDICTS = platformdirs.user_cache_path("hf-anydevice") / "kernels"
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
MIXTURE = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}


def restart():
    """Forgets all that a new process would not know."""
    for known in (ladder.chosen, ladder._faults, _messages._said):
        known.clear()
    metal._kernel.cache_clear()
    metal._library.cache_clear()


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "1")
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "1")
    shutil.rmtree(VERDICTS, ignore_errors=True)
    restart()


def build(kind="llama", **settings):
    torch.manual_seed(0)
    settings |= {"vocab_size": _tiny.VOCABULARY, "num_hidden_layers": 1, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    expected = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in expected.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.1)
    return expected


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **{"device_map": DEVICE} | options)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    expected = build(attention_bias=True)
    return load(_quantizers.mlx(expected, tmp_path_factory.mktemp("dense"))), expected


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    expected = build("qwen3_moe", **MIXTURE)
    return load(_quantizers.mlx(expected, tmp_path_factory.mktemp("mixture"))), expected


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance, check_device=False)


def assert_same_text(model, expected, tolerance=1e-4):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, wanted = (one.generate(PROMPT.to(one.device), **options) for one in (model, expected))
    assert got.sequences.tolist() == wanted.sequences.tolist()
    assert_close(got.logits, wanted.logits, tolerance)


def launches_of_a_token(model):
    """Those of Metal kernels, and all of them."""
    token = PROMPT[:1, :1].to(DEVICE)
    with torch.no_grad():
        model(token)
        before = shaders.totals["launches"], ops.launches()
        model(token)
    return shaders.totals["launches"] - before[0], ops.launches() - before[1]


def stored_verdicts():
    files = [json.loads(path.read_text()) for path in VERDICTS.glob("*.json")]
    return {verdict for file in files for verdict in file["verdicts"].values()}


def notices(caplog):
    return [message for message in caplog.messages if "kernel" in message]


def slow_down(monkeypatch, owner, *names):
    def slowly(original, *arguments):
        time.sleep(0.03)
        return original(*arguments)

    for name in names:
        slowed = partial(slowly, getattr(owner, name))
        monkeypatch.setattr(owner, name, lambda *arguments, slowed=slowed: slowed(*arguments))


def test_a_token_takes_one_launch_for_each_matrix_and_no_more_than_the_expanded_model(dense, caplog):
    model, expected = dense
    assert_same_text(model, expected)
    ours, total = launches_of_a_token(model)
    assert ours == len(layers.packed_layers(model)) == 9
    assert total <= launches_of_a_token(build(attention_bias=True).to(DEVICE))[1]
    assert stored_verdicts() == {"right"} and not notices(caplog)


def test_the_switch_keeps_our_kernels_out(dense, monkeypatch):
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", " Off")
    before = shaders.totals["launches"]
    assert_same_text(*dense)
    assert shaders.totals["launches"] == before and not stored_verdicts()


def test_a_faster_kernel_is_used_and_tried_only_once(dense, monkeypatch, caplog):
    launches_of_a_token(dense[0])  # a verdict without a time must not count
    restart()
    monkeypatch.delenv("HF_ANYDEVICE_KERNELS")
    slow_down(monkeypatch, bands._Plain, "product", "expand")
    assert launches_of_a_token(dense[0])[0] == 9
    assert stored_verdicts() == {"faster"}
    restart()
    monkeypatch.setattr(ladder, "Trial", None)
    assert launches_of_a_token(dense[0])[0] == 9 and not notices(caplog)


def test_a_slow_kernel_is_dropped_with_one_notice_unless_it_is_asked_for(dense, monkeypatch, caplog):
    monkeypatch.delenv("HF_ANYDEVICE_KERNELS")
    with monkeypatch.context() as slowed:
        slow_down(slowed, metal, "_launch")
        assert_same_text(*dense)
        assert launches_of_a_token(dense[0])[0] == 0
    [notice] = notices(caplog)
    assert "slower than plain torch" in notice and stored_verdicts() == {"slower"}
    restart()
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "1")
    assert launches_of_a_token(dense[0])[0] == 9


@pytest.mark.parametrize(
    ("sound", "faulty", "words", "stored"),
    [
        ("#define ZERO 0", "#define ZERO 1", "gives wrong numbers", {"wrong"}),
        ("typedef float", "typedef nothing", "does not compile", set()),
    ],
)
def test_a_faulty_source_is_dropped_with_one_notice(dense, monkeypatch, caplog, sound, faulty, words, stored):
    source = metal.source
    monkeypatch.setattr(metal, "source", lambda *variant: source(*variant).replace(sound, faulty))
    assert_same_text(*dense)
    assert launches_of_a_token(dense[0])[0] == 0
    [notice] = notices(caplog)
    assert words in notice and stored_verdicts() == stored


def test_a_fault_in_one_kind_of_call_drops_those_that_were_admitted(dense, monkeypatch):
    assert launches_of_a_token(dense[0])[0] == 9
    product = metal.product
    monkeypatch.setattr(metal, "product", lambda inputs, *rest: product(inputs.flip(0), *rest))
    assert_same_text(*dense)
    assert launches_of_a_token(dense[0])[0] == 0
    restart()
    assert launches_of_a_token(dense[0])[0] == 0


def test_a_trial_that_never_came_back_is_not_repeated(dense, monkeypatch, caplog):
    monkeypatch.setattr(metal, "_launch", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        assert_same_text(*dense)
    restart()
    assert_same_text(*dense)
    [notice] = notices(caplog)
    assert "ended the process" in notice and str(VERDICTS) in notice


@pytest.mark.parametrize("method", ["product", "expand"])
def test_a_kernel_that_passed_its_trial_and_no_longer_compiles_is_dropped(dense, monkeypatch, caplog, method):
    def refuse(*_):
        raise RuntimeError("no compiler today")

    assert_same_text(*dense)
    restart()
    monkeypatch.setattr(metal, method, refuse)
    assert_same_text(*dense)
    [notice] = notices(caplog)
    assert "no compiler today" in notice and stored_verdicts() == {"right"}


def test_a_cache_that_cannot_be_emptied_rules_no_kernel_out(dense, monkeypatch, caplog):
    def refuse():
        raise RuntimeError("a graph is being prepared")

    monkeypatch.setattr(torch.mps, "empty_cache", refuse)
    assert launches_of_a_token(dense[0])[0] == 9
    assert stored_verdicts() == {"right"} and not notices(caplog)


def test_an_error_of_the_users_earlier_work_is_not_swallowed(dense, monkeypatch):
    def report():
        raise IndexError("from an earlier launch")

    monkeypatch.setattr(torch.mps, "synchronize", report)
    with pytest.raises(IndexError, match="earlier launch"):
        dense[0].lm_head(torch.ones(1, 64, device=DEVICE))


@pytest.mark.parametrize("vanishing", [slice(-1, None), slice(None)], ids=["last", "all"])
def test_rows_of_untrained_tokens_rule_no_kernel_out(caplog, vanishing):
    form, parts = mlx(Noise(), 16, 64)
    parts = {role: part if role == "codes" else part.float() for role, part in parts.items()}
    for role in ("scales", "offsets"):
        parts[role][vanishing] *= 1e-5
    band = bands.Band(form, {role: part.to(DEVICE) for role, part in parts.items()}, 2**20, "kind")
    assert_close(band.look_up(torch.tensor([3], device=DEVICE), torch.half), form.expand(parts, [3]).half())
    assert not notices(caplog) and stored_verdicts() == ({"right"} if vanishing.start else set())


def test_a_kernel_that_ignores_where_its_inputs_start_is_wrong(dense, monkeypatch):
    def from_start(inputs, *rest, product=metal.product):
        return product(inputs.as_strided(inputs.shape, inputs.stride(), 0), *rest)

    monkeypatch.setattr(metal, "product", from_start)
    inputs = torch.randn(3, 64)
    assert_close(dense[0].lm_head(inputs.to(DEVICE)[-1:]), dense[1].lm_head(inputs[-1:]))


@pytest.mark.parametrize("switch", "01")
def test_nothing_waits_for_the_device_while_a_graph_is_recorded(mixture, monkeypatch, switch):
    def step():
        return model.layers[0].mlp.experts(model.embed_tokens(tokens).repeat(5, 1), chosen, weights)

    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", switch)
    model, tokens = mixture[0].model, torch.tensor([5, 9], device=DEVICE)
    chosen, weights = torch.randint(4, (10, 2)).to(DEVICE), torch.rand(10, 2).to(DEVICE)
    expected = step()
    monkeypatch.setattr(type(backends.current()), "is_recording_graph", lambda _: True)
    before = ops.syncs()
    recorded = step()
    assert ops.syncs() == before
    assert_close(recorded, expected)


def test_the_verifier_checks_the_products_that_need_gradients(dense):
    inputs = torch.randn(20, 64, device=DEVICE, requires_grad=True)
    with checking_every_call(DEVICE) as report:
        dense[0].lm_head(inputs).sum().backward()
        checked = report.checked  # with those of the trial
        dense[0].lm_head(inputs)
    assert report.checked > checked and not report.faults and "packed_product" not in report.text()


def test_a_verdict_serves_no_other_source(dense, monkeypatch):
    with monkeypatch.context() as faulty:
        faulty.setattr(metal, "expand", lambda *call, expand=metal.expand: -expand(*call))
        assert launches_of_a_token(dense[0])[0] == 0
    restart()
    monkeypatch.setattr(ladder, "edition_of", lambda _: "mended")
    assert launches_of_a_token(dense[0])[0] == 9


def test_a_trial_leaves_no_trace(dense):
    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(operator)
            return operator(*arguments, **options or {})

    def state():
        backend.reset_peak_memory()
        with torch.no_grad(), Seeing():
            layer(inputs)
        streams = torch.get_rng_state().tolist(), torch.mps.get_rng_state().tolist()
        return streams, backend.peak_memory(), backend.allocated_memory(), [seen.pop() for _ in list(seen)]

    backend, layer, seen = backends.current(), dense[0].lm_head, []
    inputs = torch.ones(1, 64, device=DEVICE)
    streams = torch.get_rng_state().tolist(), torch.mps.get_rng_state().tolist()
    with_trial = state()
    assert stored_verdicts() == {"right"}
    assert with_trial == state() and with_trial[0] == streams


@pytest.mark.parametrize("token", [-1, _tiny.VOCABULARY, 2**32])
def test_a_token_that_the_table_lacks_is_refused(dense, token):
    with pytest.raises(IndexError, match="this embedding has"):
        dense[0].get_input_embeddings()(torch.tensor([0, token], device=DEVICE))


@pytest.mark.parametrize("switch", "01")
def test_experts_decode_without_a_wait(mixture, monkeypatch, switch):
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", switch)
    assert_same_text(*mixture)
    experts = mixture[0].model.layers[0].mlp.experts
    call = [one.to(DEVICE) for one in (torch.randn(2, 64), torch.tensor([[3, 0], [3, 1]]), torch.rand(2, 2))]
    experts(*call)
    before = ops.syncs(), shaders.totals["launches"]
    experts(*call)
    assert (ops.syncs(), shaders.totals["launches"]) == (before[0], before[1] + 3 * int(switch))


@pytest.mark.parametrize("choices", [0, 3, 20, 200])
def test_the_operator_has_two_derivatives_whatever_the_order_of_the_experts(mixture, choices):
    matrix, results = mixture[0].model.layers[0].mlp.experts.matrix("gate_up_proj"), []
    experts, whole = torch.randint(4, (choices,)).to(DEVICE), matrix.values()
    given = torch.randn(choices, 64).to(DEVICE), torch.randn(4, 64).to(DEVICE)
    for product in (
        lambda inputs, bias: matrix(linear, inputs, bias, experts),
        lambda inputs, bias: (whole[experts] @ inputs[..., None])[..., 0] + bias[experts],
    ):
        leaves = [one.clone().requires_grad_() for one in given]
        first = torch.autograd.grad((result := product(*leaves)).sin().sum(), leaves, create_graph=True)
        results.append([result, first, torch.autograd.grad(first[0].square().sum(), leaves)])
    assert_close(*results, 1e-3)


def test_transforms_and_tracers_get_the_expanded_layers_numbers(dense):
    def uses(layer, inputs):
        with torch.autograd.forward_ad.dual_level():
            dual = layer(torch.autograd.forward_ad.make_dual(inputs, inputs.flip(1)))
            tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
        with torch.no_grad():
            traced = torch.jit.trace(layer, inputs, check_trace=False)(2 * inputs)
        return tangent, traced, torch.func.vmap(torch.func.grad(lambda one: layer(one).sin().sum()))(inputs)

    inputs = torch.randn(2, 64)
    assert_close(uses(dense[0].lm_head, inputs.to(DEVICE)), uses(dense[1].lm_head, inputs))


def test_torchs_kernel_for_int8_stands_above_ours_if_it_is_faster(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "0")
    expected, calls = build(attention_bias=True), []
    model = load(_quantizers.compressed_tensors(expected, tmp_path, "int-quantized", strategy="channel"))
    multiply = torch._weight_int8pack_mm
    monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda *call: calls.append(call[1]) or multiply(*call))
    slow_down(monkeypatch, bands._Plain, "product")
    assert_same_text(model, expected)
    assert calls[-1].data_ptr() == model.model.layers[0].mlp.down_proj.weight_packed.codes_0.data_ptr()


def test_bench_and_a_shared_result_hold_the_speed_of_decoding(monkeypatch, capsys):
    from anydevice_conformance.runner import probe

    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "0")
    assert cli.main(["bench", "--task", "Packed"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "Of bandwidth" in shown and "nor do the shares of bandwidth" in shown
    found = results.msgspec.convert(probe._decoding(), results.Decoding)
    packed, whole = found.decoders
    assert (packed.weights, packed.rung, whole.weights) == ("4-bit", "plain torch", "bfloat16")
    assert packed.weight_bytes == pytest.approx(whole.weight_bytes * 4.5 / 16, rel=0.03)
    assert whole.share_of_bandwidth == whole.weight_bytes * whole.tokens_per_second / found.bandwidth


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_dense_model_and_a_mixture_compile_whole_with_their_gradients(dense, mixture, tokens):
    for pair in (dense, mixture):
        results = []
        for model in (
            torch.compile(pair[0], backend="aot_eager", fullgraph=True, dynamic=tokens > 1),
            pair[1],
        ):
            inputs = torch.randn(1, tokens, 64, generator=torch.Generator().manual_seed(0))
            inputs = inputs.to(model.device).requires_grad_()
            logits = model(inputs_embeds=inputs, use_cache=False).logits
            results.append([logits, torch.autograd.grad(logits.sin().sum(), inputs)])
        assert_close(*results, 1e-3)


@pytest.mark.slow
def test_an_exported_layer_needs_nothing_of_ours(dense):
    inputs = torch.randn(2, 64)
    program = torch.export.export(dense[0].lm_head, (inputs.to(DEVICE),))
    assert "hf_anydevice." not in program.graph_module.code
    assert_close(program.module()(inputs.to(DEVICE)), dense[1].lm_head(inputs))


@pytest.mark.slow
def test_experts_with_biases_in_mxfp4(tmp_path):
    model = load(_checkpoints.mxfp4(tmp_path))
    assert_same_text(model, _checkpoints.expanded(tmp_path), 1e-3)
    assert launches_of_a_token(model)[0] == 2 * len(layers.packed_layers(model))


@pytest.mark.slow
def test_a_matrix_whose_columns_are_rearranged():
    form, parts = FORMATS["Q4_K"](Noise(), 8, 256)
    parts = {role: part.to(DEVICE) for role, part in (parts | {"order": torch.randperm(256)}).items()}
    band, values, inputs = (
        bands.Band(form, parts, 2**20, "kind"),
        form.expand(parts, slice(0, 8)),
        torch.randn(2, 256),
    )
    assert_close(band.by_kernel(inputs.to(DEVICE), None, None), inputs @ values.cpu().T, 1e-3)
    assert_close(band.values(slice(0, 8), torch.float32), values)


@pytest.mark.slow
def test_ggmls_kernels_serve_once_transformers_has_loaded_them(tmp_path, monkeypatch):
    """The Hub's binary needs a Mac. This module has the interface that transformers calls."""

    def mul_mat_vec(weight, inputs, kind, rows):
        calls.append("dense")
        return inputs.float() @ dequant.dequantize(weight, kind).reshape(rows, -1).T

    def mul_mat_id(blocks, inputs, ids, kind, rows):
        calls.append("experts")
        stack = dequant.dequantize(blocks, kind).reshape(len(blocks), rows, -1)
        return (stack[ids.long()] @ inputs.float()[:, None, :, None])[..., 0]

    calls, unused = [], {"dequantize": None, "get_rows": None}
    module = types.SimpleNamespace(mul_mat_vec=mul_mat_vec, mul_mat_id=mul_mat_id, GEMV_TYPES={12}, **unused)
    sizes = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 256}
    gguf_files.save(
        tmp_path, "qwen3moe", lambda _: gguf_files.Type.Q4_K, **sizes, **{"attention.key_length": 64}
    )
    model, expected = (load(tmp_path, gguf_file="model.gguf", device_map=place) for place in (DEVICE, "cpu"))
    monkeypatch.setattr(hub, "_gguf_kernel", hub.GgufKernel(module))
    monkeypatch.setenv("HF_ANYDEVICE_KERNELS", "0")
    slow_down(monkeypatch, bands._Plain, "product")
    assert_same_text(model, expected, 1e-3)
    calls.clear()
    assert_same_text(model, expected, 1e-3)
    assert set(calls) == {"dense", "experts"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}], ids=str
)
def test_other_ways_to_decode_in_inference_mode(dense, mixture, options):
    for pair in (dense, mixture):
        with torch.inference_mode():
            texts = [one.generate(PROMPT.to(one.device), max_new_tokens=3, **options) for one in pair]
        assert texts[0].tolist() == texts[1].tolist()


@pytest.mark.slow
def test_a_choice_serves_a_copy_that_has_moved_and_inputs_of_any_layout(dense):
    assert_same_text(*dense)
    twin = copy.deepcopy(dense[0]).cpu()
    assert_same_text(twin, dense[1])
    assert_same_text(twin.to(DEVICE), dense[1])
    both, numbers = [one.model.layers[0].self_attn.q_proj for one in (twin, dense[1])], torch.randn(64, 129)
    for view in (
        lambda x: x.T[:2],
        lambda x: x[:2, 1::2],
        lambda x: x[1, 1:65],
        lambda x: x[0, :64].expand(2, -1),
    ):
        assert_close(both[0](view(numbers.to(DEVICE))), both[1](view(numbers)))
    with torch.autocast("mps", torch.float16):
        assert_close(both[0](numbers.to(DEVICE).T[:2]).float(), both[1](numbers.T[:2]), 5e-3)


@pytest.mark.slow
def test_two_models_meet_their_first_trials_in_two_threads(dense, mixture, caplog):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda pair: assert_same_text(*pair), [dense, mixture]))
    assert stored_verdicts() == {"right"} and not notices(caplog)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_offloaded_layers_under_lora(tmp_path, place):
    peft = pytest.importorskip("peft")
    expected = build(attention_bias=True)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "mps")
    options = {"device_map": places | {"model.layers": place}, "offload_folder": tmp_path / "offloaded"}
    model = load(_quantizers.mlx(expected, tmp_path), **options)
    assert_same_text(model, expected)
    assert launches_of_a_token(model)[0] == 9
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    assert_same_text(adapted, expected)
