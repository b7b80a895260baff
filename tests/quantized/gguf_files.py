"""Writes GGUF files with the gguf package. Their blocks are random, since it cannot make every type."""

import re

import gguf
import numpy
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig, AutoModelForCausalLM, T5ForConditionalGeneration
from transformers import modeling_gguf_pytorch_utils as legacy

SIZES = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": 256,
    "feed_forward_length": 256,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "vocab_size": 64,
}


def blocks(shape, kind, random):
    """Drawn from a pool of random blocks whose values are small, as weights are."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    pool = random.integers(256, size=(4096, size), dtype=numpy.uint8)
    with numpy.errstate(all="ignore"):
        largest = numpy.abs(gguf.dequantize(pool, kind)).max(1)
    closest = numpy.argsort(numpy.nan_to_num(numpy.abs(numpy.log(largest / 0.15 + 1e-30)), nan=1e9))[:32]
    return pool[random.choice(closest, numpy.prod(shape) // values)].reshape(*shape[:-1], -1)


def write(path, architecture, metadata, tensors, **options):
    """`tensors` maps each name to its data and its type."""
    file = gguf.GGUFWriter(path, architecture, **options)
    file.add_name("small")
    file.add_tokenizer_model("none")
    file.add_token_list([str(number) for number in range(metadata["vocab_size"])])
    for key, value in metadata.items():
        adders = {int: file.add_uint32, float: file.add_float32, list: file.add_array}
        adders[type(value)](f"{architecture}.{key}", value)
    for name, (data, kind) in tensors.items():
        file.add_tensor(name, data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def random_tensors(shapes, kind_of):
    random, tensors = numpy.random.default_rng(0), {}
    for name, shape in shapes.items():
        if len(shape) > 1 and shape[-1] % 32 == 0 and "gate_inp" not in name:
            tensors[name] = blocks(shape, kind_of(name), random), kind_of(name)
        else:
            values = random.normal("norm.weight" in name, 0.1, shape).astype(numpy.float32)
            tensors[name] = -numpy.exp(values) if name.endswith("ssm_a") else values, None
    return tensors


def model_class(architecture):
    return T5ForConditionalGeneration if architecture == "t5" else AutoModelForCausalLM


def shapes_of(folder, architecture, metadata, is_tied):
    """The tensors that transformers expects of this architecture, under their names in a file."""
    head = {} if is_tied else {"output.weight": (numpy.zeros(1, numpy.float32), None)}
    write(folder / "model.gguf", architecture, metadata, head)
    config = AutoConfig.from_pretrained(folder, gguf_file="model.gguf")
    with torch.device("meta"):
        model = (
            T5ForConditionalGeneration(config)
            if architecture == "t5"
            else AutoModelForCausalLM.from_config(config)
        )
    processor = legacy.TENSOR_PROCESSORS.get(architecture, legacy.TensorProcessor)()
    weights, shapes = model.state_dict(), {}
    for name, target in legacy.get_gguf_hf_weights_map(model, processor).items():
        shape = list(weights[target].shape)
        if name.endswith("_exps"):
            name, shape[1] = f"{name}.weight", shape[1] // (1 if "down" in name else 2)
        elif architecture == "gpt2" and re.search(r"(qkv|output|up|down)\.weight", name) and "blk" in name:
            shape.reverse()
        elif "conv" in name or "gate_inp_shexp" in name:
            shape = [side for side in shape if side != 1]
        if "gate_up_exps" not in name and not (is_tied and name == "output.weight"):
            shapes[name] = shape
    return shapes


def save(folder, architecture="llama", kind_of=lambda _: Type.Q4_K, is_tied=False, shapes=None, **metadata):
    metadata = SIZES | metadata
    tensors = random_tensors(shapes or shapes_of(folder, architecture, metadata, is_tied), kind_of)
    write(folder / "model.gguf", architecture, metadata, tensors)
    return metadata, tensors
