"""Peak device memory of the loss and of the QLoRA recipe, beside the stock libraries.

Each side runs in a process of its own, and stock's with HF_ANYDEVICE=0. Exits 1 when a goal is missed.
Without a device at hand, set HF_ANYDEVICE_SIMULATE=mps: bytes are then counted by the simulator's allocator,
and times are the CPU's. `recipe` and `8b` need requirements/neighbours.txt.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table

from hf_anydevice import backends
from hf_anydevice.diagnose._simulation import is_simulated

GB = 1e9
TOKENS = 2048
LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_1B = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True}
LLAMA_8B = LLAMA | {"hidden_size": 4096, "intermediate_size": 14336}
QUIET = {"save_strategy": "no", "logging_strategy": "no", "report_to": [], "disable_tqdm": True}

# A name, stock's figure, ours, and the most that their ratio, or ours alone, may be.
Row = tuple[str, float | None, float, float | None]


def apart(is_patched: bool, work: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["HF_ANYDEVICE"] = str(int(is_patched))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def backend() -> Any:
    found = backends.current()
    if found is None:
        sys.exit("There is no device here. Set HF_ANYDEVICE_SIMULATE=mps.")
    found.load()
    return found


def loss_step(is_chunked: bool, trains_head: bool, folder: str) -> tuple[float, float]:
    """GB beyond the weights and their gradients, and seconds. The model is a head with no layers."""
    device, clock = backend(), time.process_time if is_simulated() else time.perf_counter
    config = transformers.LlamaConfig(vocab_size=150_000, hidden_size=1024, num_hidden_layers=0)
    model = transformers.LlamaForCausalLM(config).to(device.device_type)
    model.model.embed_tokens.requires_grad_(False)
    model.lm_head.requires_grad_(trains_head)
    settings = transformers.TrainingArguments(folder, use_liger_kernel=is_chunked, **QUIET)
    trainer = transformers.Trainer(model, settings)
    tokens = torch.randint(config.vocab_size, (1, 4096)).to(model.device)
    started = clock()
    with trainer.compute_loss_context_manager():
        loss = trainer.compute_loss(model, {"input_ids": tokens, "labels": tokens, "use_cache": False})
    loss.backward()
    device.synchronize()
    kept = sum(weight.nbytes * (1 + weight.requires_grad) for weight in model.parameters())
    return (device.peak_memory() - kept) / GB, clock() - started


def loss(folder: str) -> Iterator[Row]:
    for trains_head, head in ((False, "frozen"), (True, "trained")):
        turns = [
            [apart(side, loss_step, side, trains_head, folder) for side in (False, True)] for _ in range(3)
        ]
        for place, (unit, goal) in enumerate((("GB", 0.1), ("s", 1.15))):
            stock, ours = (statistics.median(turn[side][place] for turn in turns) for side in (0, 1))
            yield f"Loss, head {head}, {unit}", stock, ours, goal


def save_llama(folder: str, sizes: dict[str, Any], layers: int) -> None:
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def multiply_in_float32() -> Any:
    """Many CPUs take hours over bfloat16 products. The copies are the host's, and no device counts them."""

    def widened(kernel: Any, keys: Any, *operands: torch.Tensor, **options: Any) -> torch.Tensor:
        out = options.pop("out", None)
        result = kernel.call_boxed(keys, *(one.float() for one in operands), **options).to(operands[0].dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernel = functools.partial(widened, torch.library.get_kernel(f"aten::{name}", "CPU"))
        for overload in (name, f"{name}.out"):
            library.impl(overload, kernel, "CPU", with_keyset=True)
    return library


def tune(
    folder: str, is_recipe: bool, uses_trl: bool, targets: Any = "all-linear"
) -> tuple[float, float, float]:
    """GB at the peak of two steps, at the peak of loading, and of the loaded weights."""
    import datasets
    import peft
    import trl

    from anydevice_conformance.suites.fixes._tiny import tokenizer

    device, _kept_alive = backend(), is_simulated() and multiply_in_float32()
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    loading = {"quantization_config": four_bits} if is_recipe else {"device_map": device.device_type}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **loading)
    loading_peak, weights = device.peak_memory(), device.allocated_memory()
    device.reset_peak_memory()
    lora = peft.LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM")
    # The first step is there to make the optimizer's state, so it is short.
    tokens = [torch.randint(3, model.config.vocab_size, (length,)).tolist() for length in (8, TOKENS)]
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    settings = QUIET | {"max_steps": 2, "per_device_train_batch_size": 1, "bf16": True}
    settings |= {"gradient_checkpointing": True, "train_sampling_strategy": "sequential"}
    settings |= {"optim": "paged_adamw_8bit", "use_liger_kernel": True} if is_recipe else {}
    if uses_trl:
        config = trl.SFTConfig(folder, max_length=TOKENS, **settings)
        trainer = trl.SFTTrainer(
            model, config, train_dataset=data, processing_class=tokenizer(), peft_config=lora
        )
    else:
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(peft.get_peft_model(model, lora), arguments, train_dataset=data)
    trainer.train()
    return device.peak_memory() / GB, loading_peak / GB, weights / GB


def recipe(folder: str) -> Iterator[Row]:
    apart(False, save_llama, folder, LLAMA_1B, 16)
    for uses_trl, name in ((False, "Trainer"), (True, "SFTTrainer")):
        stock, ours = (max(apart(side, tune, folder, side, uses_trl)) for side in (False, True))
        yield f"Llama 3.2 1B's shape, {name}, GB", stock, ours, 0.25


def eight_billion(folder: str) -> Iterator[Row]:
    measured = []
    for layers in (2, 4):
        apart(False, save_llama, folder, LLAMA_8B, layers)
        measured.append(apart(True, tune, folder, True, True))
        yield f"Llama 3.1 8B's shape, {layers} layers, training, GB", None, measured[-1][0], None
    # Each on its own: with few layers the peak is in loading, which grows more slowly.
    for name, two, four in zip(("training", "loading", "weights"), *measured, strict=True):
        yield f"Worked out for 32 layers, {name}, GB", None, two + (four - two) / 2 * 30, 8


def report(rows: Iterable[Row]) -> bool:
    """Prints the rows, and says whether a goal was missed."""
    table = Table(
        "", "Stock", "Ours", "Ratio", "At most", title="simulated " * is_simulated() + backend().name
    )
    is_missed = False
    for name, stock, ours, goal in rows:
        misses = goal is not None and ours / (stock or 1) > goal
        cells = [f"{value:.3g}" if value else "" for value in (stock, ours, stock and ours / stock, goal)]
        table.add_row(name, *cells, style="bold" * misses)
        is_missed |= misses
    Console().print(table)
    return is_missed


def in_folders(parts: Iterable[Callable[[str], Iterator[Row]]]) -> Iterator[Row]:
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            yield from part(folder)


def main() -> int:
    parts = {"loss": loss, "recipe": recipe, "8b": eight_billion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    return report(in_folders([parts[only]] if only else parts.values()))


if __name__ == "__main__":
    sys.exit(main())
