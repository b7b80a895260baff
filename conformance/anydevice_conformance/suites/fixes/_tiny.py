"""Small models, data and Trainers, and ways to skip what a device or a release does not have."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

VOCABULARY = 64


def llama(**settings: Any) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**{"vocab_size": VOCABULARY} | sizes | settings)
    return transformers.LlamaForCausalLM(config)


def gpt2(**settings: Any) -> Any:
    """It has dropout after each block."""
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes | settings
    )
    return transformers.GPT2LMHeadModel(config)


def tokens(rows: int = 8, length: int = 8) -> torch.Tensor:
    return torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(1))


def arguments(device: torch.device, folder: Path, **settings: Any) -> Any:
    defaults = {
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "optim": "adamw_torch",
    }
    return transformers.TrainingArguments(
        str(folder), use_cpu=device.type == "cpu", report_to=[], disable_tqdm=True, **defaults | settings
    )


def trainer(model: Any, device: torch.device, folder: Path, **settings: Any) -> Any:
    samples = [{"input_ids": row, "labels": row} for row in tokens(16)]
    made = arguments(device, folder, **settings)
    made._n_gpu = min(made.n_gpu, 1)  # the same batches whatever the number of cards
    return transformers.Trainer(model, made, train_dataset=samples, eval_dataset=samples[:4])


def tokenizer(size: int = VOCABULARY) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


class LargestTensor(TorchDispatchMode):
    """The most elements that any operator gives, in a tensor that has memory."""

    elements = 0

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def weights(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def runtime(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def total_memory(device: torch.device) -> int | None:
    module = runtime(device)
    if hasattr(module, "get_device_properties"):
        return module.get_device_properties(device).total_memory
    return module.recommended_max_memory() if hasattr(module, "recommended_max_memory") else None


def needs_accelerator(device: torch.device) -> None:
    if device.type == "cpu":
        pytest.skip("is about an accelerator")


def needs_two_cards(device: torch.device) -> None:
    if device.type not in ("cuda", "mlu") or runtime(device).device_count() < 2:
        pytest.skip("needs two cards")


def needs_autocast(device: torch.device, dtype: torch.dtype) -> None:
    if not has_autocast(device, dtype):
        pytest.skip(f"the device has no mixed precision in {dtype}")


def has_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Asks by trying."""
    try:
        square = torch.ones(2, 2, device=device)
        with torch.autocast(device.type, dtype):
            return (square @ square).dtype == dtype
    except (AssertionError, RuntimeError, TypeError):
        return False


def dtype_option(dtype: torch.dtype) -> dict[str, torch.dtype]:
    return {"dtype" if hasattr(transformers.LlamaConfig(), "dtype") else "torch_dtype": dtype}


def run_script(folder: Path, code: str, *launcher: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """For what depends on a fresh process. `launcher` stands between Python and the script."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code), encoding="utf-8")
    command = [sys.executable, *launcher, str(script)]
    environment = {**os.environ, **variables}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def free_port() -> str:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def torchrun(processes: int) -> tuple[str, ...]:
    address = ("--master-addr", "127.0.0.1", "--master-port", free_port())
    return ("-m", "torch.distributed.run", "--nproc-per-node", str(processes), *address)


def as_only_rank() -> dict[str, str]:
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    return {**ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
