"""Training and generation as people run them, in models with the usual depth and a small width."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers

_WORDS = 512
_DECODER = {
    "vocab_size": _WORDS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": list(range(8))}
_WHISPER = {
    **{f"{side}_{name}": 4 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")},
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "d_model": 64,
    "max_source_positions": 100,
    "vocab_size": _WORDS,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
}
# For each workload: its model type, its head, and its sizes.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "lora": ("qwen3", "CausalLM", _DECODER),
    "encoder": ("bert", "SequenceClassification", _DECODER),
    "experts": ("qwen3_moe", "CausalLM", _DECODER | _EXPERTS),
    "delta-net": (
        "qwen3_next",
        "CausalLM",
        _DECODER | _DELTA | {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    ),
    "whisper": ("whisper", "SpeechSeq2Seq", _WHISPER),
}
TRAINED = [name for name, (kind, *_) in _MODELS.items() if kind in transformers.CONFIG_MAPPING]
GENERATING = [name for name in TRAINED if name != "encoder"]
# Called with the number of each step or token, as it ends.
Tick = Callable[[int], None]


def model(name: str) -> Any:
    kind, head, sizes = _MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def train(name: str, steps: int, tick: Tick) -> None:
    """With Trainer's defaults, on padded batches of varied length. No step logs."""
    trained = model(name)
    if name == "lora":
        trained = peft.get_peft_model(trained, peft.LoraConfig(target_modules="all-linear"))

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
            tick(state.global_step)

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=4,
            max_steps=steps,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        lengths = torch.randint(16, 96, (4 * steps,), generator=torch.Generator().manual_seed(0)).tolist()
        trainer = transformers.Trainer(
            trained, arguments, lambda lengths: _batch(name, lengths), lengths, callbacks=[Ticking()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def generate(name: str, device: torch.device, tokens: int, tick: Tick) -> None:
    """Greedy, from a left-padded batch. The end token is looked for, and never comes."""
    inputs = _batch(name, [12, 20])
    del inputs["labels"]
    inputs = {
        key: (value if name == "whisper" else value.flip(1)).to(device) for key, value in inputs.items()
    }
    generator, written = model(name).to(device).eval(), iter(range(tokens + 1))
    generator.register_forward_pre_hook(lambda *_: tick(next(written)))
    generator.generate(**inputs, max_new_tokens=tokens + 1, do_sample=False, eos_token_id=_WORDS)


def _batch(name: str, lengths: list[int]) -> dict[str, torch.Tensor]:
    draws = torch.Generator().manual_seed(sum(lengths))
    is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(3, _WORDS, is_real.shape, generator=draws) * is_real
    labels = ids[:, 0] % 2 if name == "encoder" else ids.masked_fill(~is_real, -100)
    if name == "whisper":
        return {"input_features": torch.randn(len(lengths), 80, 200, generator=draws), "labels": labels}
    return {"input_ids": ids, "attention_mask": is_real.long(), "labels": labels}
