"""Memory of packed models against the size of their files, and of tuning an 8B model in GGUF's Q4_K_M.

Each figure is taken in a process of its own. Exits 1 when a goal is missed. Without a device at hand, set
HF_ANYDEVICE_SIMULATE=mps. The device's memory is then the host's, as on a Mac, and counts in the host's peak.
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy
import psutil
import torch
import transformers
from rich.console import Console
from rich.table import Table

from anydevice_conformance.suites.fixes import _checkpoints, _quantizers, _tiny
from hf_anydevice.diagnose._simulation import is_simulated
from memory import GB, LLAMA_8B, QUIET, TOKENS, apart, backend, multiply_in_float32

FORMATS = ("GGUF Q4_K_M", "MLX", "AWQ", "GPTQ", "compressed-tensors", "float8", "FP8", "MXFP4")
# 190M parameters, of which the embedding and the head are 66M.
LLAMA = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_hidden_layers": 8,
}
# A name, the figure, and the most that it may be.
Row = tuple[str, float, float | None]


def q4_k_m(sizes: dict[str, int], layers: int) -> dict[str, tuple[tuple[int, ...], Any]]:
    """Shapes and types. llama.cpp gives six bits to the head, and to two matrices in half the layers."""
    kinds, width, inner = gguf.GGMLQuantizationType, sizes["hidden_size"], sizes["intermediate_size"]
    keys = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    tensors: dict[str, tuple[tuple[int, ...], Any]] = {
        "token_embd": ((sizes["vocab_size"], width), kinds.Q4_K),
        "output": ((sizes["vocab_size"], width), kinds.Q6_K),
        "output_norm": ((width,), kinds.F32),
    }
    for layer in range(layers):
        finer = kinds.Q6_K if layer % 2 else kinds.Q4_K
        own = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), ((width,), kinds.F32)),
            **dict.fromkeys(("attn_q", "attn_output"), ((width, width), kinds.Q4_K)),
            **dict.fromkeys(("ffn_gate", "ffn_up"), ((inner, width), kinds.Q4_K)),
            "attn_k": ((keys, width), kinds.Q4_K),
            "attn_v": ((keys, width), finer),
            "ffn_down": ((width, inner), finer),
        }
        tensors |= {f"blk.{layer}.{name}": one for name, one in own.items()}
    return tensors


def write_gguf(folder: Path, sizes: dict[str, int], layers: int) -> None:
    file = gguf.GGUFWriter(folder / "model.gguf", "llama")
    file.add_block_count(layers)
    file.add_context_length(TOKENS)
    file.add_embedding_length(sizes["hidden_size"])
    file.add_feed_forward_length(sizes["intermediate_size"])
    file.add_head_count(sizes["num_attention_heads"])
    file.add_head_count_kv(sizes["num_key_value_heads"])
    file.add_vocab_size(sizes["vocab_size"])
    file.add_token_list([str(number) for number in range(sizes["vocab_size"])])
    random = numpy.random.default_rng(0)
    for name, (shape, kind) in q4_k_m(sizes, layers).items():
        if len(shape) == 1:
            file.add_tensor(f"{name}.weight", numpy.ones(shape, numpy.float32))
        else:  # bytes this low make small scales, so nothing overflows
            data = random.integers(8, size=gguf.quant_shape_to_byte_shape(shape, kind), dtype=numpy.uint8)
            file.add_tensor(f"{name}.weight", data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def write_each(root: Path) -> None:
    folders = {name: root / name for name in FORMATS}
    folders["GGUF Q4_K_M"].mkdir()
    write_gguf(folders["GGUF Q4_K_M"], LLAMA, LLAMA["num_hidden_layers"])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.LlamaConfig(**LLAMA), dtype=torch.float16
    )
    _quantizers.mlx(model, folders["MLX"], size=64)
    _quantizers.awq(model, folders["AWQ"], size=128)
    _quantizers.gptq(model, folders["GPTQ"], size=128, desc_act=True)
    _quantizers.compressed_tensors(model, folders["compressed-tensors"], num_bits=4, group_size=128)
    _quantizers.float8(model, folders["float8"])
    _checkpoints.fp8(folders["FP8"], **LLAMA, dtype=torch.float16)
    _checkpoints.mxfp4(folders["MXFP4"], **LLAMA | {"intermediate_size": 1024}, dtype=torch.float16)


def load(folder: Path, dtype: torch.dtype) -> Any:
    options = {"gguf_file": "model.gguf"} if (folder / "model.gguf").exists() else {}
    place = backend().device_type
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=place, **options)


def decode(folder: Path) -> tuple[float, float, float]:
    """As multiples of the file: the device after loading and at the peak of decoding, and the host's peak."""
    device, _kept_alive = backend(), is_simulated() and multiply_in_float32()
    # The libraries' own code is no part of loading a file.
    with tempfile.TemporaryDirectory() as small:
        load(_checkpoints.mxfp4(Path(small)), torch.float16)
        load(_checkpoints.fp8(Path(small)), torch.float16)
    if folder.name == "compressed-tensors":
        import compressed_tensors  # noqa: F401
    on_host, on_device = psutil.Process().memory_info().rss, device.allocated_memory()
    model = load(folder, torch.float16)
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    loaded = device.allocated_memory()
    device.reset_peak_memory()
    model.generate(_tiny.tokens(1, 16).to(model.device), max_new_tokens=2, min_new_tokens=2, do_sample=False)
    size = next(folder.glob("model.*")).stat().st_size
    return (
        (loaded - on_device) / size,
        (device.peak_memory() - on_device) / size,
        (host_peak - on_host) / size,
    )


def formats(root: Path) -> Iterator[Row]:
    apart(False, write_each, root)
    for name in FORMATS:
        figures = apart(True, decode, root / name)
        goals = {"after loading": 1.1, "peak of decoding": 1.25, "host's peak": 1.5}
        for (what, goal), figure in zip(goals.items(), figures, strict=True):
            yield f"{name}, {what}, times the file", figure, goal


def tune(folder: Path) -> tuple[float, float, float]:
    """GB of the loaded weights, and beyond them at a step's peak: until the loss is done with, and after."""
    import datasets
    import peft
    import trl

    device, _kept_alive = backend(), is_simulated() and multiply_in_float32()
    model = load(folder, torch.bfloat16)
    weights, peaks = device.allocated_memory(), []

    def end_the_loss(*_: Any) -> None:
        peaks.append(device.peak_memory())
        device.reset_peak_memory()

    model.model.norm.register_full_backward_pre_hook(end_the_loss)
    # The first step is there to make the optimizer's state, so it is short.
    tokens = [torch.randint(3, model.config.vocab_size, (length,)).tolist() for length in (8, TOKENS)]
    settings = QUIET | {"max_steps": 2, "per_device_train_batch_size": 1, "bf16": True, "max_length": TOKENS}
    settings |= {"gradient_checkpointing": True, "train_sampling_strategy": "sequential"}
    trl.SFTTrainer(
        model,
        trl.SFTConfig(str(folder), optim="paged_adamw_8bit", use_liger_kernel=True, **settings),
        train_dataset=datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens}),
        processing_class=_tiny.tokenizer(),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    ).train()
    return weights / GB, (peaks[-1] - weights) / GB, (device.peak_memory() - weights) / GB


def eight_billion(folder: Path) -> Iterator[Row]:
    """From runs with one and two layers and a quarter of the vocabulary, which fit in a small machine."""

    def file_size(sizes: dict[str, int], layers: int) -> float:
        shapes = (gguf.quant_shape_to_byte_shape(*one) for one in q4_k_m(sizes, layers).values())
        return float(sum(map(numpy.prod, shapes)))

    small, runs = LLAMA_8B | {"vocab_size": LLAMA_8B["vocab_size"] // 4}, []
    for layers in (1, 2):
        apart(False, write_gguf, folder, small, layers)
        runs.append(apart(True, tune, folder))
        for what, figure in zip(
            ("weights", "more in the loss", "more in the backward pass"), runs[-1], strict=True
        ):
            yield f"{layers} of Llama 3.1 8B's layers, {what}, GB", figure, None
    weights = runs[1][0] * file_size(LLAMA_8B, 32) / file_size(small, 2)
    loss, backward = (one + 31 * (two - one) for one, two in zip(runs[0][1:], runs[1][1:], strict=True))
    # trl's loss holds the head in bfloat16. Its tiles do not grow with the vocabulary.
    loss += (LLAMA_8B["vocab_size"] - small["vocab_size"]) * small["hidden_size"] * 2 / GB
    yield "Worked out for 8B, weights, GB", weights, None
    yield "Worked out for 8B, peak in the loss, GB", weights + loss, 6
    yield "Worked out for 8B, peak in the backward pass, GB", weights + backward, 6


def main() -> int:
    parts = {"formats": formats, "8b": eight_billion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    os.environ["HF_ANYDEVICE_PACKED"] = "1"
    os.environ.setdefault("HF_ANYDEVICE_KERNELS", "0")  # plain torch takes the most memory
    table, is_missed = (
        Table("", "Figure", "At most", title="simulated " * is_simulated() + backend().name),
        False,
    )
    for part in [parts[only]] if only else parts.values():
        with tempfile.TemporaryDirectory() as folder:
            for name, figure, goal in part(Path(folder)):
                misses = goal is not None and figure > goal
                table.add_row(name, f"{figure:.3f}", str(goal or ""), style="bold" * misses)
                is_missed |= misses
    Console().print(table)
    return is_missed


if __name__ == "__main__":
    sys.exit(main())
