"""Quantizes a model with a format's own tool, on the CPU: `python makers.py TOOL FOLDER`.

Each checkpoint gets an expected.pt beside it, with tokens and the logits that the tool gives for them.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy
import torch
import transformers
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris, and the capital of Italy is Rome. The capital of Spain is"


def source():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


def pretrained():
    tokenizer = transformers.AutoTokenizer.from_pretrained(source())
    model = transformers.AutoModelForCausalLM.from_pretrained(source(), dtype=torch.float32)
    return model, tokenizer, tokenizer(TEXT, return_tensors="pt").input_ids


def expect(folder, tokens, logits):
    torch.save({"tokens": tokens, "logits": torch.as_tensor(logits).detach().float()}, folder / "expected.pt")


def write_gguf(model, path):
    """conda-forge's llama.cpp comes without its conversion script."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_name("smollm2")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_vocab_size(config.vocab_size)
    words = json.loads(Path(source(), "tokenizer.json").read_text())["model"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(words["vocab"], key=words["vocab"].get))
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in words["merges"]])
    file.add_bos_token_id(config.bos_token_id)
    file.add_eos_token_id(config.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.ndim == 2 else weight
        file.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_cpp(folder):
    write_gguf(pretrained()[0], whole := folder / "f16.gguf")
    (out := folder / "q4_k_m").mkdir()
    subprocess.run(["llama-quantize", whole, out / "model.gguf", "Q4_K_M", "1"], check=True)
    saving = ["--save-logits", "--logits-output-dir", folder]
    subprocess.run(["llama-debug", "-m", out / "model.gguf", "-p", TEXT, "-t", "1", *saving], check=True)
    tokens = numpy.fromfile(folder / "llamacpp-model-tokens.bin", numpy.int32)
    last = numpy.fromfile(folder / "llamacpp-model.bin", numpy.float32)
    expect(out, torch.tensor(tokens).long()[None], last[None, None])


def mlx_logits(folder, tokens):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(Path(folder))
    model.set_dtype(mx.float32)
    return numpy.array(model(mx.array(tokens.numpy())))


def mlx_lm(folder):
    from mlx_lm import convert

    tokens = pretrained()[2]
    convert(source(), str(out := folder / "mixed_3_6"), quantize=True, quant_predicate="mixed_3_6")
    expect(out, tokens, mlx_logits(out, tokens))


def mlx_lm_again(folder):
    """The logits of a checkpoint that something else has written."""
    tokens = torch.load(folder / "expected.pt")["tokens"]
    expect(folder, tokens, mlx_logits(folder, tokens))


SMALL = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.08,
    "pad_token_id": 0,
}
MIXTURE = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{side}_head_dim": 32 for side in ("key", "value")},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
# The model, its settings, and mlx-lm's.
SMALL_MODELS = {
    **{f"llama-{bits}": ("llama", {}, {"bits": bits}) for bits in (2, 5, 8)},
    "llama-mxfp8": ("llama", {}, {"bits": 8, "mode": "mxfp8"}),
    "llama-nvfp4": ("llama", {}, {"group_size": 16, "mode": "nvfp4"}),
    "mixtral": ("mixtral", MIXTURE, {"bits": 3}),
    "qwen3_moe": ("qwen3_moe", MIXTURE, {}),
    "gemma3": ("gemma3_text", {"query_pre_attn_scalar": 32, "num_hidden_layers": 6}, {"bits": 6}),
    "gpt_oss": ("gpt_oss", MIXTURE | {"rope_parameters": {"rope_type": "default"}}, {"mode": "mxfp4"}),
    "qwen3_next": ("qwen3_next", MIXTURE | HYBRID | {"shared_expert_intermediate_size": 64}, {}),
    "qwen3_5": ("qwen3_5_text", HYBRID, {}),
}


def mlx_lm_small(folder):
    """Other architectures and modes, with random weights."""
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    for name, (kind, settings, options) in SMALL_MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
        # mlx-lm converts gpt-oss from its MXFP4 release, which has an output to a row.
        tensors = {
            key.replace("_proj", "_proj.weight") if is_stack else key: one.mT.contiguous()
            if is_stack
            else one
            for key, one in model.state_dict().items()
            for is_stack in [kind == "gpt_oss" and one.ndim == 3]
        }
        model.save_pretrained(plain := folder / "plain" / name, state_dict=tensors)
        # It reads the keys that published configurations have.
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        older = settings | rope | {"model_type": kind.replace("5_text", "5")}
        converted, declared = load_model(plain, model_config=older)
        converted, declared = quantize_model(converted, declared, **{"group_size": 32, "bits": 4} | options)
        save_model(out := folder / name, converted)
        save_config(declared, out / "config.json")
        expect(out, tokens := torch.randint(128, (1, 12)), mlx_logits(out, tokens))
        if kind == "qwen3_5_text":  # published ones nest this configuration in a multimodal one
            nested = {"model_type": "qwen3_5", "text_config": config.to_dict()}
            save_config(nested | {"quantization": declared["quantization"]}, out / "config.json")


def auto_round(folder):
    from auto_round import AutoRound

    for name, is_symmetric in (("gptq", True), ("awq", False)):
        model, tokenizer, tokens = pretrained()
        options = {"bits": 4, "group_size": 64, "sym": is_symmetric, "iters": 0, "disable_opt_rtn": True}
        tool = AutoRound(model, tokenizer, device_map="cpu", **options)
        rounded, _ = tool.quantize()
        logits = rounded.float()(tokens).logits
        tool.save_quantized(str(folder / name), format=f"auto_{name}")
        expect(next((folder / name).rglob("config.json")).parent, tokens, logits)


def compressed_tensors(folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, _, tokens = pretrained()
    scheme = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64, "symmetric": False}}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.detach().unflatten(1, (-1, 64))
            found = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
            layer.weight_scale.data, layer.weight_zero_point.data = found
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(out := folder / "w4a16_asymmetric")
    compressor.update_config(str(out))
    expect(out, tokens, transformers.AutoModelForCausalLM.from_pretrained(out)(tokens).logits)


if __name__ == "__main__":
    with torch.no_grad():
        globals()[sys.argv[1]](Path(sys.argv[2]))
