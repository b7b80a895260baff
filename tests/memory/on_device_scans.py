"""Run on a simulated device by test_memory.py: hybrid models give the same values in pieces as whole."""

import copy
import importlib

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

import hf_anydevice
from anydevice_conformance.suites.architectures import _small
from anydevice_conformance.suites.fixes import _tiny
from hf_anydevice.memory.scans import kinds, layers, pieces, room

DEVICE = hf_anydevice.device()
IS_NEW = not transformers.__version__.startswith("4")
SIZES = {
    "qwen3_next": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
        "intermediate_size": 16,
        "mlp_only_layers": [0, 1, 2],
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
    },
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8, "chunk_size": 24},
}
OTHERS = (
    "bailing_hybrid bamba falcon_h1 granitemoehybrid kimi_linear nemotron_h olmo_hybrid qwen3_5_text zamba2"
)
LENGTH = 150


@pytest.fixture(params=list(SIZES)[: 1 + IS_NEW])
def model(request):
    torch.manual_seed(0)
    sizes = {"vocab_size": _tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3, "use_cache": False}
    config = AutoConfig.for_model(request.param, initializer_range=0.15, **sizes | SIZES[request.param])
    return with_long_memory(AutoModelForCausalLM.from_config(config)).to(DEVICE).train()


@pytest.fixture(autouse=True)
def pieced(monkeypatch):
    """For each scan in pieces, whether it had a state to start from. The pieces are short here."""
    scans = []

    def counted(function, scan, arguments):
        scans.append(arguments[scan.state] is not None)
        return pieces.scan_in_pieces(function, scan, arguments)

    monkeypatch.setattr(layers, "scan_in_pieces", counted)
    monkeypatch.setattr(pieces, "_TOKENS", 64)
    return scans


@pytest.fixture
def both_ways(monkeypatch, pieced):
    def run(program, model):
        whole = program(copy.deepcopy(model))
        assert not pieced
        monkeypatch.setattr(layers, "overflows", lambda *_: True)
        in_pieces = program(copy.deepcopy(model))
        assert pieced
        return in_pieces, whole

    return run


def with_long_memory(model):
    """So that a state that is lost between two pieces shows."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.view(-1).copy_(torch.linspace(-7, -2, weight.numel()))
    return model


def tokens(rows=2, length=LENGTH):
    return _tiny.tokens(rows, length).to(DEVICE)


def gradients(model, loss):
    loss.backward()
    return [loss.detach(), *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def error(got, expected):
    pairs = zip(got, expected, strict=True)
    return max(float((one - other).float().norm() / (other.float().norm() + 1e-5)) for one, other in pairs)


def step(model, **options):
    return gradients(model, model(tokens(), labels=tokens(), **options).loss)


def padded(model):
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [70]])
    return step(model, attention_mask=mask.long().to(DEVICE))


def packed(model):
    sample = (torch.arange(LENGTH) >= 80).int().expand(2, -1).to(DEVICE)
    return step(model, seq_idx=sample)


def checkpointed(model, use_reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    return step(model)


def checkpointed_reentrantly(model):
    return checkpointed(model, use_reentrant=True)


def generating(model):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "use_cache": True}
    with torch.inference_mode():
        return (
            model.eval().generate(tokens(), do_sample=False, return_dict_in_generate=True, **options).logits
        )


def with_other_weights(model):
    weights = {name: (weight.detach() * 1.1).requires_grad_() for name, weight in model.named_parameters()}
    loss = torch.func.functional_call(model, weights, tokens(), {"labels": tokens()}, tie_weights=False).loss
    return torch.autograd.grad(loss, list(weights.values()))


def second_derivative(model):
    model.set_attn_implementation("eager")
    loss = model(tokens(1, 70), labels=tokens(1, 70)).loss
    (slope,) = torch.autograd.grad(loss, model.get_input_embeddings().weight, create_graph=True)
    return gradients(model, slope.square().sum())


@pytest.mark.parametrize(
    "program",
    [
        padded,
        packed,
        checkpointed,
        checkpointed_reentrantly,
        generating,
        with_other_weights,
        second_derivative,
    ],
)
def test_pieces_give_the_values_of_the_whole(model, both_ways, program):
    assert error(*both_ways(program, model)) < 1e-3


@pytest.mark.skipif(not IS_NEW, reason="a cache is continued only a token at a time")
def test_a_text_continues_from_a_cache_that_is_then_overwritten(model, both_ways, pieced):
    def continued(model):
        with torch.no_grad():
            first = model(tokens(2, 70), use_cache=True)
        name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
        logits = model(tokens(), use_cache=True, **{name: first[name]}).logits
        if pieced:  # stock has kept the overwritten state, and cannot go backward
            logits.sum().backward()
        return [logits.detach(), first[name].get_recurrent_state(0).detach()]

    assert error(*both_ways(continued, model)) < 1e-3 and any(pieced)


@pytest.mark.parametrize(
    ("program", "layers_that_fit", "is_pieced"),
    [
        (step, 3.5, False),
        (step, 1.5, True),
        (packed, 1.5, True),
        (checkpointed, 1.5, False),
        (checkpointed, 0.5, True),
    ],
)
def test_only_what_would_not_fit_runs_in_pieces(
    model, monkeypatch, pieced, program, layers_that_fit, is_pieced
):
    sizes, judge = [], layers.overflows
    monkeypatch.setattr(layers, "overflows", lambda *given: sizes.append(given[1]) or judge(*given))
    with torch.no_grad():
        model(tokens())
    total = model.get_memory_footprint() + layers_that_fit * sizes[0]
    monkeypatch.setattr(room, "total_memory", lambda _: total)
    program(model)
    assert bool(pieced) == is_pieced


def test_under_autocast_pieces_are_as_exact_as_the_whole(model, both_ways):
    def mixed(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(tokens(), labels=tokens()).loss
        return gradients(model, loss)

    exact = step(copy.deepcopy(model))
    in_pieces, whole = both_ways(mixed, model)
    assert error(in_pieces, exact) < 1.5 * error(whole, exact)


@pytest.mark.slow
def test_a_compiled_model_stays_one_graph(model, monkeypatch, pieced):
    model.config.num_hidden_layers, ids = 1, tokens(1, 20)
    expected = model(ids).logits
    monkeypatch.setattr(layers, "overflows", lambda *_: True)
    logits = torch.compile(model, fullgraph=True, backend="aot_eager")(ids).logits
    assert error([logits.detach()], [expected.detach()]) < 1e-4 and not pieced


@pytest.mark.slow
@pytest.mark.skipif(not IS_NEW, reason="these scans are no functions of their own")
@pytest.mark.parametrize("model_type", OTHERS.split())
def test_the_other_hybrid_models(model_type, both_ways):
    torch.manual_seed(0)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    model = with_long_memory(_small.build(model_class, _small.Style.NARROW)).to(DEVICE)
    assert error(*both_ways(lambda model: step(model, use_cache=False), model)) < 1e-3


@pytest.mark.skipif(not IS_NEW, reason="the older scans keep other tensors")
@pytest.mark.parametrize(
    ("folder", "name", "scan"),
    [
        ("qwen3_next", "torch_chunk_gated_delta_rule", kinds.DELTA_RULE),
        ("kimi_linear", "chunk_kimi_delta_attention", kinds.KIMI_DELTA_RULE),
        ("mamba2", "mamba2_chunk_scan", kinds.MAMBA2),
    ],
)
def test_the_estimate_is_what_upstream_keeps(folder, name, scan):
    function = getattr(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"), name)
    head, number = (1, 512, 2, 128), (1, 512, 2)
    if scan is kinds.MAMBA2:
        shapes = {"hidden_states": (*number, 64), "dt": number, "B": head, "C": head, "A": (2,), "D": (2,)}
        options = {"chunk_size": 256}
    else:
        shapes = {"query": head, "key": head, "value": head, "beta": number}
        shapes["g"] = number if scan is kinds.DELTA_RULE else head
        options = {"chunk_size": 64, "use_qk_l2norm_in_kernel": True}
    given = {
        name: torch.zeros(shape, dtype=torch.bfloat16).requires_grad_() for name, shape in shapes.items()
    }
    kept = {}

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        function(**given, **options)
    floats = sum(storage.nbytes() for storage in kept.values()) / (4 * 512 * 2)
    assert scan.floats(given | options) == pytest.approx(floats, rel=0.1)
