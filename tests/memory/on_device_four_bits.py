"""Run on a simulated device by test_memory.py: what users do with a mixture of experts in 4 bits."""

import copy

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import accelerate
from transformers.quantizers.auto import Bnb4BitHfQuantizer

import hf_anydevice
from anydevice_conformance.suites.fixes import _tiny
from anydevice_conformance.suites.fixes.conftest import fresh_accelerate  # noqa: F401
from hf_anydevice import backends
from hf_anydevice.backends.base import Memory
from hf_anydevice.memory.packed import layers

bitsandbytes = pytest.importorskip("bitsandbytes", minversion="0.50").functional
pytest.importorskip("transformers", minversion="5.27")

DEVICE = hf_anydevice.device()
TOKENS = _tiny.tokens(2)
# In gpt-oss an input is a row, and there are biases. Its 44 columns also make blocks span rows.
MIXTURES = {
    "qwen3_moe": {"moe_intermediate_size": 96, "num_experts": 8},
    "gpt_oss": {"intermediate_size": 44, "num_local_experts": 8},
}


def saved(folder, kind="qwen3_moe", **sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_experts_per_tok": 2, "head_dim": 32} | sizes
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    config = AutoConfig.for_model(kind, vocab_size=_tiny.VOCABULARY, **MIXTURES[kind] | sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"))


def load(folder, device_map=None, skipped=None, is_double=True, **options):
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=is_double,
        llm_int8_skip_modules=skipped,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=four_bits, device_map=device_map or DEVICE, **options
    )


def rounded(folder):
    """Stock's 4-bit model, whose whole experts are given the values that bitsandbytes would leave them."""
    model = load(folder, skipped=["lm_head", "experts"])
    for layer in model.model.layers:
        for stack in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj):
            for expert in stack.data.mT if layer.mlp.experts.is_transposed else stack.data:
                packed = bitsandbytes.quantize_4bit(
                    expert.contiguous(), quant_type="nf4", compress_statistics=True
                )
                expert.copy_(bitsandbytes.dequantize_4bit(*packed))
    return model


def packed_count(model):
    return len(layers.packed_layers(model))


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device)).logits.float()


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("kind", MIXTURES)
def test_the_values_are_bitsandbytes_own_on_the_device_and_on_the_cpu(kind, tmp_path):
    model, reference = load(saved(tmp_path, kind)), rounded(tmp_path)
    assert (packed_count(model), packed_count(reference)) == (2, 0)
    assert_close(logits(model), logits(reference))
    texts = [one.generate(TOKENS.to(DEVICE), max_new_tokens=3, do_sample=False) for one in (model, reference)]
    assert torch.equal(*texts)
    for layer in layers.packed_layers(model):
        layer.matrix("down_proj").budget = layer.matrix("gate_up_proj").budget = 1
    assert_close(*(logits(copy.deepcopy(one).to("cpu")) for one in (model, reference)))
    assert_close(logits(model.to("cpu").to(DEVICE)), logits(reference))
    assert packed_count(model) == 2
    assert_close(logits(model.dequantize()), logits(reference))
    assert packed_count(model) == 0


@pytest.mark.parametrize(
    ("skipped", "count"),
    [("model.layers.1", 1), ("down_proj", 0), ("model.layers.0.mlp.experts.3.up_proj", 1), ("mlp.gate", 2)],
)
def test_the_skip_list(base, skipped, count):
    assert packed_count(load(base, skipped=["lm_head", skipped])) == count


def test_the_cpu_and_the_switch_leave_the_experts_whole(base, monkeypatch):
    assert packed_count(load(base, "cpu")) == 0
    monkeypatch.setenv("HF_ANYDEVICE_PACKED", "0")
    assert packed_count(load(base)) == 0


def test_an_automatic_device_map_counts_true_sizes(base, monkeypatch):
    planned, adjust = {}, Bnb4BitHfQuantizer._process_model_before_weight_loading

    def note(self, model, **options):
        adjust(self, model, **options)
        planned.update(accelerate.compute_module_sizes(model, self)[0])

    monkeypatch.setattr(Bnb4BitHfQuantizer, "_process_model_before_weight_loading", note)
    model = load(base, "auto", max_memory={"mps" if DEVICE.type == "mps" else 0: 600_000, "cpu": 10**9})
    held = sum(part.nbytes for part in model.model.layers[0].mlp.experts.buffers())
    assert planned["model.layers.0.mlp.experts"] == pytest.approx(held)
    assert model.device.type == DEVICE.type and packed_count(model) == 2


def test_loading_holds_one_layer_expanded_also_from_a_4bit_checkpoint(tmp_path, monkeypatch):
    backend, source = backends.current(), saved(tmp_path / "base", num_hidden_layers=12)
    stock = load(source, skipped=["lm_head", "experts"])
    stock.config.quantization_config.llm_int8_skip_modules = None
    stock.save_pretrained(tmp_path / "stock")
    whole = stock.get_memory_footprint()
    monkeypatch.setattr(type(backend), "memory", lambda *_: Memory(whole, whole))
    for loader in (load, None):
        before = backend.allocated_memory()
        backend.reset_peak_memory()
        model = load(source) if loader else AutoModelForCausalLM.from_pretrained(tmp_path / "stock")
        assert packed_count(model) == 12 and backend.peak_memory() - before < 0.4 * whole
        del model


def test_what_is_saved_is_what_stock_saves_and_reads(base, tmp_path):
    model, reference = load(base), rounded(base)
    model.save_pretrained(tmp_path / "ours")
    reference.save_pretrained(tmp_path / "stock")
    ours, stock = (load_file(tmp_path / side / "model.safetensors") for side in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map=DEVICE)
    assert (packed_count(model), packed_count(again)) == (2, 0)
    assert_close(logits(again), logits(model))


def test_a_model_too_large_to_save_expanded_is_refused(base, tmp_path):
    model = load(base)
    layers.packed_layers(model)[0].matrix("down_proj").shape = torch.Size((2**20, 2**15, 2**15))
    with pytest.raises(ValueError, match="on the adapter without merging"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_experts_of_the_wrong_shape_are_not_misread(tmp_path):
    path = saved(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors |= {name: one.T.contiguous() for name, one in tensors.items() if "down_proj" in name}
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(RuntimeError, match="mismatch"):
        load(tmp_path)


def test_experts_that_were_packed_one_by_one_are_refused_as_on_stock(base, tmp_path, monkeypatch):
    load(base).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name], state = bitsandbytes.quantize_4bit(tensors[name], quant_type="nf4")
        tensors |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    for switch in "01":
        monkeypatch.setenv("HF_ANYDEVICE_PACKED", switch)
        with pytest.raises(RuntimeError, match=r"mismatch|conversion"):
            AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)


def test_nothing_expanded_is_kept_for_the_backward_pass(tmp_path):
    backend = backends.current()
    model = load(saved(tmp_path, moe_intermediate_size=256, num_experts_per_tok=8)).requires_grad_(False)
    model.enable_input_require_grads()
    before = backend.allocated_memory()
    loss = model(TOKENS[:1, :2].to(DEVICE)).logits.sum()
    assert backend.allocated_memory() - before < 8 * 256 * 64 * 4  # the smallest of four stacks
    loss.backward()


@pytest.mark.parametrize(
    "targets", [pytest.param(["q_proj", "v_proj"], marks=pytest.mark.slow), "all-linear"]
)
def test_lora_trains_saves_and_merges_as_on_whole_experts(base, tmp_path, targets):
    def tuned(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=2, target_modules=targets, task_type="CAUSAL_LM")
        )
        settings = {"gradient_checkpointing": True, "optim": "sgd", "learning_rate": 0.1}
        _tiny.trainer(model, DEVICE, tmp_path, **settings).train()
        return model.eval()

    model, reference = tuned(load(base)), tuned(rounded(base))
    assert packed_count(model) == 2
    assert_close(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(reference))
    assert (logits(model) - logits(load(base))).abs().max() > 0.01
    model.save_pretrained(tmp_path / "adapter")
    for other in (load(base), rounded(base)):
        assert_close(logits(peft.PeftModel.from_pretrained(other, tmp_path / "adapter")), logits(model))
    merged = [logits(one.merge_and_unload()) for one in (model, reference)]
    assert (merged[0] - merged[1]).norm() < 0.02 * merged[1].norm()
