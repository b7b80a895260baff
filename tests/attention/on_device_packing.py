"""Packed batches as people really make them. test_devices.py runs this on a simulated device."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from small_models import build
from torch.testing._internal.distributed.fake_pg import FakeStore

import hf_anydevice

# The first runs in one pass where the release allows, and the second always sample by sample.
BOTH_WAYS = pytest.mark.parametrize("model_type", ["llama", "opt"])
HAS_INTERFACE = hasattr(transformers, "AttentionMaskInterface")


def tokens(*shape):
    return torch.randint(5, 80, shape, generator=torch.Generator().manual_seed(0))


def positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


def run(model, *values, **options):
    moved = {
        name: value.to(model.device) if torch.is_tensor(value) else value for name, value in options.items()
    }
    return model(*(value.to(model.device) for value in values), **moved)


def alone(model, ids, lengths):
    return torch.cat([run(model, sample).logits for sample in ids.view(1, -1).split(lengths, 1)], 1)


def assert_close(got, expected):
    torch.testing.assert_close(got.cpu(), expected.cpu(), atol=2e-4, rtol=1e-3)


@BOTH_WAYS
@pytest.mark.parametrize("implementation", ["eager", "flash_attention_2"])
def test_several_rows_with_padding_on_both_sides(model_type, implementation, device):
    model, ids = build("causal", model_type, implementation).to(device), tokens(2, 8)
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 0, 0], [0, 1, 1, 1, 1, 1, 1, 1]])
    places = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 0], [1, 0, 0, 1, 2, 0, 1, 2]])
    stated = {"seq_idx": (places == 0).cumsum(1)} if implementation == "eager" else {}
    logits = run(model, ids, attention_mask=mask, position_ids=places, **stated).logits.cpu()
    assert logits.isfinite().all()
    assert_close(logits[mask.bool()][None], alone(model, ids[mask.bool()], (4, 2, 1, 3, 3)))


def test_a_masked_token_within_a_sample(device):
    model, ids = build("causal", "llama").to(device), tokens(1, 7)
    mask, places = torch.tensor([[1, 1, 1, 1, 0, 1, 1]]), torch.tensor([[0, 1, 2, 0, 1, 1, 2]])
    logits = run(
        model, ids, attention_mask=mask, position_ids=places, seq_idx=(places == 0).cumsum(1)
    ).logits.cpu()
    assert_close(logits[mask.bool()][None], alone(model, ids[mask.bool()], (3, 3)))


@BOTH_WAYS
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_beside_a_mask_no_positions_mean_packing(model_type, implementation, device):
    on_cpu, ids = build("causal", model_type, implementation, depth=1), tokens(1, 6)
    model = copy.deepcopy(on_cpu).to(device)
    for places in ([0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 2, 3], [5, 4, 3, 2, 1, 0]):
        for mask in ([1] * 6, [1] * 5 + [0]):
            call = {"attention_mask": torch.tensor([mask]), "position_ids": torch.tensor([places])}
            assert_close(run(model, ids, **call).logits, on_cpu(ids, **call).logits)


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, {"position_ids": positions(3, 4)}),
        ({"position_ids": positions(3, 4)}, {"position_ids": positions(7)}),
        ({"position_ids": positions(3, 4)}, {"attention_mask": torch.tensor([[1, 0, 1, 1, 1, 1, 1]])}),
    ],
    ids=["restarts", "counts-on", "adds-a-mask"],
)
def test_a_wrapper_that_changes_the_marks_is_heeded_as_on_the_cpu(given, changed, device):
    def changing(forward, *values, **options):
        place = options["input_ids"].device
        return forward(*values, **options | {name: value.to(place) for name, value in changed.items()})

    on_cpu, ids = build("causal", "llama", depth=1), tokens(1, 7)
    model = copy.deepcopy(on_cpu).to(device)
    for each in (model, on_cpu):
        each.model.forward = functools.partial(changing, each.model.forward)
    assert_close(*(run(each, ids, use_cache=False, **given).logits for each in (model, on_cpu)))


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_marks_that_are_edited_in_place_are_read_again(mode, device):
    model, ids = build("causal", "llama", depth=1).to(device), tokens(1, 7)
    with mode():
        places = positions(7).to(device)
        for lengths in ((7,), (3, 4), (7,)):
            places.data.copy_(positions(*lengths))
            assert_close(run(model, ids, position_ids=places).logits, alone(model, ids, lengths))


@BOTH_WAYS
def test_what_only_looks_like_packing_is_left_alone(model_type, device):
    on_cpu, ids = build("causal", model_type), tokens(2, 6)
    model = copy.deepcopy(on_cpu).to(device)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 0, 1, 1, 1]])
    calls = [
        {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)},
        {"attention_mask": torch.ones_like(mask), "position_ids": torch.tensor([[0, 1, 5, 5, 6, 9]] * 2)},
        {"attention_mask": mask, "position_ids": torch.zeros_like(mask)},
    ]
    for call in calls:
        real = call["attention_mask"].bool()
        assert_close(run(model, ids, **call).logits.cpu()[real], run(on_cpu, ids, **call).logits[real])

    def continued(model):
        cache = run(model, ids, use_cache=True).past_key_values
        return run(
            model, ids[:, :4], past_key_values=cache, position_ids=positions(2, 2).expand(2, -1)
        ).logits

    assert_close(continued(model), continued(on_cpu))


def test_the_cpu_is_left_as_it_was(device):
    model, ids = build("causal", "opt"), tokens(1, 7)
    assert not torch.allclose(
        run(model, ids, position_ids=positions(4, 3)).logits, alone(model, ids, (4, 3)), atol=0.01
    )


@BOTH_WAYS
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradients_under_checkpointing(model_type, reentrant, device):
    model, ids = build("causal", model_type).to(device).train(), tokens(1, 9)
    expected = torch.autograd.grad(alone(model, ids, (4, 5)).square().mean(), list(model.parameters()))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    run(model, ids, position_ids=positions(4, 5)).logits.square().mean().backward()
    for weight, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(weight.grad, gradient)


def test_a_plain_model_is_run_once(device):
    model, calls = build("causal", "llama", "flash_attention_2").to(device), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(None))
    run(model, tokens(1, 9), position_ids=positions(2, 3, 4))
    assert len(calls) == 1


def test_every_output_is_joined(device):
    model, ids = build("causal", "opt", "eager").to(device), tokens(1, 8)
    wanted = {"output_hidden_states": True, "output_attentions": True}
    packed, last = (
        run(model, ids, position_ids=positions(3, 2, 3), **wanted),
        run(model, ids[:, 5:], **wanted),
    )
    assert_close(packed.hidden_states[1][:, 5:], last.hidden_states[1])
    assert_close(packed.attentions[1][:, :, 5:], torch.nn.functional.pad(last.attentions[1], (5, 0)))
    as_tuple = run(model, ids, position_ids=positions(3, 2, 3), return_dict=False)
    assert type(as_tuple) is tuple
    assert_close(as_tuple[0], packed.logits)


def test_a_head_whose_forward_is_called_directly_as_peft_does(device):
    model, ids = build("causal", "mamba").to(device), tokens(1, 7)
    logits = model.forward(ids.to(device), seq_idx=torch.tensor([[0, 0, 0, 1, 1, 1, 1]]).to(device)).logits
    assert_close(logits, alone(model, ids, (3, 4)))


def test_embeddings_in_place_of_ids(device):
    model, ids = build("causal", "bloom").to(device), tokens(1, 7)
    embeddings = model.get_input_embeddings()(ids.to(device))
    assert_close(
        run(model, inputs_embeds=embeddings, position_ids=positions(3, 4)).logits, alone(model, ids, (3, 4))
    )


def test_a_refusal_names_its_cause_and_leaves_nothing_behind(device):
    model, ids = build("causal", "opt").to(device), tokens(1, 7)
    before = run(model, ids).logits
    with pytest.raises(ValueError, match="cannot share the cache"):
        run(model, ids, position_ids=positions(3, 4), past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="cu_seq_lens_q ends at 9"):
        run(model, ids, cu_seq_lens_q=torch.tensor([0, 3, 9]))
    assert_close(run(model, ids).logits, before)


def test_several_processes_need_checkpointing_that_allows_several_calls(device):
    model, ids = build("causal", "opt").to(device).train(), tokens(1, 7)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        assert_close(run(model, ids, position_ids=positions(3, 4)).logits, alone(model, ids, (3, 4)))
        model.gradient_checkpointing_enable({"use_reentrant": True})
        with pytest.raises(ValueError, match="use_reentrant=False"):
            run(model, ids, position_ids=positions(3, 4))
    finally:
        torch.distributed.destroy_process_group()


def test_a_users_model_is_left_as_it_is_and_the_stock_one_within_reads_the_marks(device):
    def forward(self, input_ids, position_ids):
        return self.inner(input_ids).logits, self.inner(input_ids, position_ids=position_ids).logits

    on_cpu, ids = build("causal", "opt", "eager"), tokens(1, 7)
    model = type("Twice", (transformers.PreTrainedModel,), {"forward": forward})(on_cpu.config)
    model.inner = copy.deepcopy(on_cpu).to(device)
    unmarked, marked = run(model, ids, position_ids=positions(3, 4))
    assert vars(type(model))["forward"] is forward
    assert_close(unmarked, on_cpu(ids).logits)
    assert_close(marked, alone(on_cpu, ids, (3, 4)))


def test_an_encoders_segments_see_each_other_until_packing_is_stated(device):
    on_cpu, ids = build("masked", "bert"), tokens(1, 7)
    model = copy.deepcopy(on_cpu).to(device)
    call = {"attention_mask": torch.ones_like(ids), "position_ids": positions(2, 2, 3)}
    assert_close(run(model, ids, **call).logits, on_cpu(ids, **call).logits)
    stated = run(model, ids, **call, cu_seq_lens_q=torch.tensor([0, 4, 7])).logits
    first = on_cpu(ids[:, :4], attention_mask=torch.ones(1, 4), position_ids=positions(2, 2)).logits
    assert_close(stated, torch.cat([first, on_cpu(ids[:, 4:]).logits], 1))


def test_samples_stay_apart_within_torch_func_grad(device):
    model, ids = build("causal", "llama", "eager", depth=1).to(device), tokens(1, 7).to(device)
    name = "model.layers.0.self_attn.v_proj.weight"
    weight, marks = model.get_parameter(name), {"position_ids": positions(3, 4).to(device)}

    def loss(weight):
        return torch.func.functional_call(model, {name: weight}, ids, marks).logits.square().mean()

    (expected,) = torch.autograd.grad(alone(model, ids, (3, 4)).square().mean(), weight)
    assert_close(torch.func.grad(loss)(weight.detach()), expected)


@pytest.mark.skipif(not HAS_INTERFACE, reason="these releases do not compile whole")
def test_one_compiled_graph_serves_every_packing(device):
    model, ids = build("causal", "llama", depth=1).to(device), tokens(1, 9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for index, lengths in enumerate([(4, 5), (9,), (1, 6, 2)]):
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            logits = compiled(ids.to(device), position_ids=positions(*lengths).to(device)).logits
        assert_close(logits, alone(model, ids, lengths))


def test_a_compiled_model_that_must_run_samples_apart_refuses(device):
    model, ids = build("masked", "convbert", depth=1).to(device), tokens(1, 9)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(
            compiled(ids.to(device), position_ids=positions(9).to(device)).logits, run(model, ids).logits
        )
        with pytest.raises(ValueError, match="compiled graph"):
            compiled(ids.to(device), position_ids=positions(4, 5).to(device))


def test_models_keep_their_signature_and_pickle_without_the_package(device):
    model = build("causal", "llama")
    assert list(inspect.signature(model.forward).parameters)[:3] == [
        "input_ids",
        "attention_mask",
        "position_ids",
    ]
    run(model.to(device), tokens(1, 7), position_ids=positions(3, 4))
    assert b"anydevice" not in pickle.dumps(model.cpu())


@pytest.mark.parametrize("is_hooked", [False, True])
def test_deactivating_brings_the_leak_back_and_activating_mends_it(device, is_hooked):
    model, ids = build("causal", "opt").to(device), tokens(1, 7)
    for part in model.modules() if is_hooked else ():
        add_hook_to_module(part, ModelHook())  # it holds `forward` as it is now
    expected = alone(model, ids, (3, 4))
    hf_anydevice.deactivate()
    try:
        assert not torch.allclose(run(model, ids, position_ids=positions(3, 4)).logits, expected, atol=0.01)
    finally:
        hf_anydevice.activate()
    assert_close(run(model, ids, position_ids=positions(3, 4)).logits, expected)
