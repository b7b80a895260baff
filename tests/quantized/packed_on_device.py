"""Run on a simulated device by test_quantized.py: packed models are read rightly, and work as usual."""

import copy
import io
import json
import pickle
from functools import partial

import gguf
import gguf_files
import numpy
import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_anydevice
from anydevice_conformance.suites.fixes import _checkpoints, _tiny
from anydevice_conformance.suites.fixes._quantizers import awq, compressed_tensors, float8, gptq, mlx
from anydevice_conformance.suites.fixes.conftest import fresh_accelerate  # noqa: F401
from hf_anydevice import backends
from hf_anydevice.memory.packed import ggml, layers

DEVICE = hf_anydevice.device()
TOKENS = _tiny.tokens(2)
SIZES = {
    "vocab_size": _tiny.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}
MIXTURE = {"num_experts_per_tok": 2, "num_local_experts": 12, "moe_intermediate_size": 32}
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(autouse=True)
def small_models_stay_packed(monkeypatch):
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "1")


def build(kind="llama", **settings):
    torch.manual_seed(0)
    sizes = SIZES | (MIXTURE if kind in ("mixtral", "qwen3_moe") else {}) | settings
    return AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **{"device_map": DEVICE} | options)


def logits(model):
    tokens = TOKENS.to(DEVICE if model.device.type == "meta" else model.device)
    others = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(tokens, use_cache=False, **others).logits


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=10 * tolerance, atol=tolerance, check_device=False)


def packed_names(model):
    return {name for name, layer in model.named_modules() if isinstance(layer, layers.Packed)}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensor(folder, name, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    if (changed := change(tensors.pop(name, None))) is not None:
        tensors[name] = changed.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


FORMATS = {
    **{f"mlx-{bits}": partial(mlx, bits=bits) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-mixed": partial(mlx, bits=3, layers={DOWN: 6, "model.embed_tokens": 5}),
    **{f"gptq-{bits}": partial(gptq, bits=bits) for bits in (2, 3, 4, 8)},
    "gptq-act-order": partial(gptq, desc_act=True),
    "gptq-v2": partial(gptq, checkpoint_format="gptq_v2", size=-1),
    "gptq-dynamic": partial(gptq, dynamic={"+:.*down_proj": {"bits": 8}}),
    "awq": awq,
    "ct-group": partial(compressed_tensors, num_bits=4, group_size=32),
    "ct-3-asymmetric": partial(compressed_tensors, num_bits=3, group_size=32, symmetric=False),
    "ct-channel-asymmetric": partial(compressed_tensors, num_bits=8, strategy="channel", symmetric=False),
    "ct-tensor-asymmetric": partial(compressed_tensors, num_bits=4, strategy="tensor", symmetric=False),
    "ct-int8": partial(compressed_tensors, layout="int-quantized", strategy="channel", symmetric=False),
    "ct-float8": partial(compressed_tensors, layout="float-quantized", type="float", strategy="tensor"),
    "ct-float8-block": partial(
        compressed_tensors, layout="float-quantized", type="float", strategy="block", block_structure=[16, 32]
    ),
    "float8": float8,
}
CASES = [
    *(("llama", name) for name in FORMATS),
    *(("qwen3_moe", name) for name in ("mlx-3", "gptq-act-order", "awq", "ct-3-asymmetric", "ct-float8")),
    ("mixtral", "mlx-4"),
    ("mixtral", "gptq-4"),
    ("gemma2", "mlx-4"),
    ("gpt2", "gptq-4"),
]


@pytest.mark.parametrize(("kind", "name"), CASES)
def test_a_format_gives_its_values_and_is_saved_as_it_came(kind, name, tmp_path):
    expected = build(kind, **({"n_inner": 160} if kind == "gpt2" else {}))
    model = load(FORMATS[name](expected, tmp_path))
    assert_close(logits(model), logits(expected))
    original = load_file(tmp_path / "model.safetensors")
    assert model.get_memory_footprint() < 1.02 * sum(tensor.nbytes for tensor in original.values()) + 2000

    model.save_pretrained(tmp_path / "again")
    again = load_file(tmp_path / "again/model.safetensors")
    assert again.keys() == original.keys()
    assert all(
        torch.equal(again[key].view(torch.uint8), one.view(torch.uint8)) for key, one in original.items()
    )
    configs = [json.loads((folder / "config.json").read_text()) for folder in (tmp_path, tmp_path / "again")]
    assert configs[0] == configs[1]


@pytest.mark.parametrize("kind", sorted(ggml.BLOCKS), ids=lambda number: Type(number).name)
def test_a_gguf_type_has_the_values_that_the_gguf_package_gives(kind):
    data = gguf_files.blocks((6, 512), Type(kind), numpy.random.default_rng(kind))
    got = ggml.Ggml(6, 512, kind).expand({"codes": torch.from_numpy(data).to(DEVICE)}, slice(0, 6))
    torch.testing.assert_close(
        got.cpu(), torch.from_numpy(gguf.dequantize(data, Type(kind))), rtol=1e-6, atol=1e-9
    )


def test_every_type_of_the_gguf_package_is_served():
    assert set(gguf.quants._type_traits) - {Type.BF16} <= ggml.BLOCKS.keys()


EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 256}
QWEN35 = {
    "attention.key_length": 64,
    "rope.dimension_count": 16,
    "rope.freq_base": 1e4,
    "rope.dimension_sections": [2, 3, 3, 0],
    "full_attention_interval": 4,
    **{f"ssm.{key}": value for key, value in {"conv_kernel": 4, "state_size": 64, "group_count": 2}.items()},
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
}
QWEN35_SHAPES = {
    "token_embd.weight": (64, 256),
    "output_norm.weight": (256,),
    **{f"blk.0.{name}.weight": (256,) for name in ("attn_norm", "post_attention_norm")},
    **{
        f"blk.0.{name}.weight": (256, 256)
        for name in ("attn_gate", "ssm_out", "ffn_gate", "ffn_up", "ffn_down")
    },
    **{f"blk.0.{name}.weight": (4, 256) for name in ("ssm_alpha", "ssm_beta")},
    **dict.fromkeys(("blk.0.ssm_a", "blk.0.ssm_dt.bias"), (4,)),
    "blk.0.attn_qkv.weight": (512, 256),
    "blk.0.ssm_conv1d.weight": (512, 4),
    "blk.0.ssm_norm.weight": (64,),
}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"is_tied": True},
    "gemma3": {"is_tied": True, "attention.key_length": 64},
    "starcoder2": {"is_tied": True},
    "stablelm": {},
    "nemotron": {},
    "gpt2": {"is_tied": True},
    "bloom": {"is_tied": True},
    "falcon": {"is_tied": True},
    "t5": {"attention.key_length": 64, "attention.relative_buckets_count": 8},
    "mamba": {"is_tied": True, "ssm.inner_size": 512, "ssm.state_size": 16, "ssm.time_step_rank": 16},
    "qwen3moe": EXPERTS | {"attention.key_length": 64},
    "qwen35": QWEN35 | {"shapes": QWEN35_SHAPES},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gguf_architecture_gives_the_logits_that_stock_does(architecture, tmp_path):
    def kind_of(name):
        return Type.Q6_K if "up" in name or "embd" in name else Type.Q4_K

    gguf_files.save(tmp_path, architecture, kind_of, **ARCHITECTURES[architecture])
    read = partial(gguf_files.model_class(architecture).from_pretrained, tmp_path, gguf_file="model.gguf")
    model, expected = read(device_map=DEVICE), read(device_map="cpu")
    assert not packed_names(expected)
    assert model.get_memory_footprint() < 1.1 * (tmp_path / "model.gguf").stat().st_size
    assert_close(logits(model), logits(expected), 1e-3)
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(type(model).from_pretrained(tmp_path / "again")), logits(expected), 1e-3)


def test_a_checkpoint_in_several_files_is_read_whole(tmp_path):
    expected = build()
    load(gptq(expected, tmp_path)).save_pretrained(tmp_path / "shards", max_shard_size="4KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 5
    assert_close(logits(load(tmp_path / "shards")), logits(expected))

    metadata, tensors = gguf_files.save(tmp_path)
    gguf_files.write(tmp_path / "split.gguf", "llama", metadata, tensors, split_max_tensors=5)
    first, *_, last = sorted(tmp_path.glob("split-*.gguf"))
    assert_close(logits(load(tmp_path, gguf_file=first.name)), logits(load(tmp_path, gguf_file="model.gguf")))
    last.unlink()
    with pytest.raises(ValueError, match="number 3 is not beside it"):
        load(tmp_path, gguf_file=first.name)


def cut(folder, name="model.safetensors", keep=-100):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])


DAMAGE = [
    (gptq, cut, r"cut short: model\..* ends .* past the end"),
    (mlx, partial(cut, keep=100), "its header is unreadable"),
    (gptq, partial(edit_config, bits=8), r"proj\.qzeros has the shape"),
    (gptq, partial(edit_config, group_size=16), r"proj\.qzeros has the shape"),
    (gptq, partial(edit_config, checkpoint_format="marlin"), r"proj\.qweight .*'marlin'"),
    (gptq, partial(edit_tensor, name=f"{DOWN}.g_idx", change=lambda one: one + 1), r"g_idx names a group"),
    (gptq, partial(edit_tensor, name=f"{DOWN}.scales", change=lambda _: None), rf"lacks {DOWN}\.scales"),
    (
        gptq,
        partial(edit_tensor, name=f"{DOWN}.bias", change=lambda _: torch.ones(64)),
        rf"{DOWN}\.bias belongs",
    ),
    (awq, partial(edit_config, version="GEMV"), r"proj\.qweight .*'gemv'"),
    (awq, partial(edit_tensor, name=f"{DOWN}.scales", change=torch.t), rf"{DOWN}\.scales has the shape"),
    (
        awq,
        partial(edit_tensor, name="model.norm.weight", change=lambda _: None),
        r"no tensor for model\.norm",
    ),
    (
        awq,
        partial(edit_tensor, name="model.norm.weight", change=lambda one: one[1:]),
        r"norm\.weight has the shape",
    ),
    (mlx, partial(edit_config, bits=8, group_size=16), r"weight expands to the shape"),
    (mlx, partial(edit_config, mode="fancy"), r"weight is stored with mode='fancy'"),
    (mlx, partial(edit_tensor, name=f"{DOWN}.biases", change=lambda _: None), rf"lacks {DOWN}\.biases"),
    (FORMATS["ct-group"], cut, "cut short"),
    (
        FORMATS["ct-group"],
        partial(edit_tensor, name=f"{DOWN}.weight_scale", change=torch.t),
        "scale has the shape",
    ),
]


@pytest.mark.parametrize(("save", "damage", "message"), DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name(save, damage, message, tmp_path):
    damage(save(build(), tmp_path))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_damaged_gguf_file_is_refused_by_name(tmp_path):
    metadata, tensors = gguf_files.save(tmp_path)
    up, (data, kind) = "blk.0.ffn_up.weight", tensors["blk.0.ffn_up.weight"]
    changes = {
        "expands to the shape|has the shape": {up: (data[:128], kind)},
        "has the GGUF type I8": {up: (numpy.zeros((256, 256), numpy.int8), None)},
    }
    for message, changed in changes.items():
        gguf_files.write(tmp_path / "wrong.gguf", "llama", metadata, tensors | changed)
        with pytest.raises(ValueError, match=f"{up} ({message})"):
            load(tmp_path, gguf_file="wrong.gguf")
    for keep, message in ((-100, r"cut short: \S+\.weight ends"), (200, "its header is unreadable")):
        cut(tmp_path, "model.gguf", keep)
        with pytest.raises(ValueError, match=message):
            load(tmp_path, gguf_file="model.gguf")


def test_weights_stay_packed_only_where_stock_refuses_or_they_do_not_fit(tmp_path, monkeypatch):
    expected = build()
    refused, served = awq(expected, tmp_path / "awq"), _checkpoints.mxfp4(tmp_path / "mxfp4")
    assert packed_names(load(served)) and not packed_names(load(served, device_map="cpu"))
    assert not packed_names(load(served, quantization_config=transformers.Mxfp4Config(dequantize=True)))
    monkeypatch.delenv("HF_ANYDEVICE_PACKED")
    assert packed_names(load(refused)) and not packed_names(load(served))
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "0")
    model = load(refused)
    assert not packed_names(model) and not hasattr(model.config, "quantization_config")
    assert_close(model.state_dict(), expected.state_dict(), 0)


def test_a_gguf_model_that_fits_expanded_can_be_tuned_and_saved(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_ANYDEVICE_PACKED")
    gguf_files.save(tmp_path)
    model = load(tmp_path, gguf_file="model.gguf")
    assert not packed_names(model)
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(load(tmp_path / "again")), logits(model))
    assert _tiny.trainer(with_lora(model), DEVICE, tmp_path).train().global_step == 2


def with_lora(model, **settings):
    torch.manual_seed(0)
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    if model.config.model_type == "gpt_oss":
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def generates(model, _):
    with torch.inference_mode():
        return model.generate(TOKENS.to(model.device), max_new_tokens=3, do_sample=False)


def runs_in_a_pipeline(model, _):
    pipeline = transformers.pipeline("text-generation", model, tokenizer=_tiny.tokenizer())
    return torch.tensor(
        pipeline("1 2", max_new_tokens=2, do_sample=False, return_tensors=True)[0]["generated_token_ids"]
    )


def is_copied_moved_and_cast(model, _):
    return logits(copy.deepcopy(model).cpu().double().float().to(model.device))


def uses_flash_attention(model, _):
    model.set_attn_implementation("flash_attention_2")
    return logits(model)


def is_pickled(model, _):
    data = pickle.dumps(model)
    assert b"hf_anydevice" not in data
    return logits(pickle.load(io.BytesIO(data)))


def has_second_derivatives(model, _):
    model.set_attn_implementation("eager")
    inputs = model.get_input_embeddings()(TOKENS.to(model.device)).detach().requires_grad_()
    (first,) = torch.autograd.grad(model(inputs_embeds=inputs).logits.mean(), inputs, create_graph=True)
    return torch.autograd.grad(first.square().sum(), inputs)


def trains_resumes_and_loads_an_adapter(model, folder):
    fresh = copy.deepcopy(model)
    settings = {"optim": "sgd", "gradient_checkpointing": True, "save_strategy": "steps", "save_steps": 1}
    _tiny.trainer(with_lora(model), DEVICE, folder, **settings).train()
    trainer = _tiny.trainer(with_lora(copy.deepcopy(fresh)), DEVICE, folder, **settings)
    trainer.train(folder / "checkpoint-1")
    adapted = peft.PeftModel.from_pretrained(fresh, folder / "checkpoint-2")
    assert_close(logits(adapted), logits(trainer.model.eval()))
    assert packed_names(adapted) or not packed_names(model)
    return logits(adapted)


def merges_and_saves(model, folder):
    with_lora(model).merge_and_unload().save_pretrained(folder)
    assert "quantization_config" not in (folder / "config.json").read_text()
    return logits(load(folder, device_map="cpu"))


def is_trained_whole(model, folder):
    _tiny.trainer(model, DEVICE, folder, optim="sgd").train()
    return logits(model.eval())


def is_dequantized(model, _):
    model = model.dequantize() if packed_names(model) else model
    return model.state_dict(), model.get_memory_footprint()


def is_edited(model, _):
    model.get_output_embeddings().weight.data[:5] *= 2
    model.model.layers[0].self_attn.o_proj.weight.data += 0.01
    return logits(model)


def gets_more_words(model, _):
    torch.manual_seed(0)
    model.resize_token_embeddings(80, mean_resizing=False)
    return logits(model)[..., :64]


KEEPING = [
    generates,
    runs_in_a_pipeline,
    is_copied_moved_and_cast,
    uses_flash_attention,
    is_pickled,
    has_second_derivatives,
    trains_resumes_and_loads_an_adapter,
]


@pytest.fixture(scope="module", params=["tied", "mixture", "mxfp4"])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "mxfp4":
        return _checkpoints.mxfp4(folder), _checkpoints.expanded(folder)
    expected = build(tie_word_embeddings=True) if request.param == "tied" else build("qwen3_moe")
    return mlx(expected, folder), expected


@pytest.mark.parametrize(
    "use", [*KEEPING, merges_and_saves, is_trained_whole, is_dequantized, is_edited, gets_more_words]
)
def test_a_packed_model_behaves_as_the_expanded_one(checkpoint, use, tmp_path):
    folder, expected = checkpoint
    model = load(folder, device_map=None).to(DEVICE)
    size = model.get_memory_footprint()
    assert size < 0.6 * expected.get_memory_footprint()
    assert_close(use(model, tmp_path / "packed"), use(copy.deepcopy(expected).to(DEVICE), tmp_path / "plain"))
    base = sum(one.nbytes for name, one in model.state_dict().items() if "lora_" not in name)
    assert base < 1.1 * size or use not in KEEPING


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"init_lora_weights": "olora"},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_other_adapters_get_the_expanded_models_gradients(settings, tmp_path):
    expected, results = build(), []
    for model in (load(mlx(expected, tmp_path)), expected.to(DEVICE)):
        adapted = with_lora(model, **settings)
        (loss := adapted(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE)).loss).backward()
        results.append(
            [loss, {name: one.grad for name, one in adapted.named_parameters() if one.requires_grad}]
        )
    assert_close(*results)


def test_autocast_and_the_compiler_give_the_expanded_models_logits(tmp_path):
    expected = build(tie_word_embeddings=True)
    model = load(mlx(expected, tmp_path))
    assert_close(logits(torch.compile(model, backend="aot_eager", fullgraph=True)), logits(expected))
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(logits(model), logits(expected.to(DEVICE)), 0.02)


def test_nothing_expanded_is_kept_for_the_backward_pass(tmp_path):
    layer = load(gptq(build(hidden_size=256, intermediate_size=1024), tmp_path)).get_submodule(DOWN)
    inputs, kept = torch.randn(2, 1024, device=DEVICE, requires_grad=True), []
    backend = backends.current()
    backend.reset_peak_memory()
    before = backend.allocated_memory()
    with torch.autograd.graph.saved_tensors_hooks(kept.append, id):
        layer(inputs).sum().backward()
    assert not kept and backend.peak_memory() - before < 256 * 1024 * 4 / 2


def test_a_device_map_counts_the_packed_size_and_can_offload(tmp_path):
    expected = build(num_hidden_layers=2, tie_word_embeddings=True)
    room = {"mps" if DEVICE.type == "mps" else 0: expected.get_memory_footprint() // 2, "cpu": 2**30}
    model = load(mlx(expected, tmp_path), device_map="auto", max_memory=room)
    assert {one.device.type for one in model.state_dict().values()} == {DEVICE.type}

    places = dict.fromkeys(["model.norm", "model.rotary_emb", "model.layers.0"], DEVICE.type)
    places |= dict.fromkeys(["model.embed_tokens", "lm_head", "model.layers.1"], "disk")
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    assert_close(logits(model), logits(expected))
    assert all(one.is_meta for one in model.model.layers[1].state_dict().values())


def test_a_model_for_another_task_gets_a_new_head(tmp_path):
    expected = build(pad_token_id=0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        mlx(expected, tmp_path), device_map=DEVICE
    )
    assert_close(model.model(TOKENS.to(DEVICE))[0], expected.model(TOKENS)[0])
    model.save_pretrained(tmp_path / "again")
    assert_close(logits(type(model).from_pretrained(tmp_path / "again")), logits(model))
