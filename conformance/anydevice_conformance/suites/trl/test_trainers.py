"""Two steps of each trainer: the same loss, and the same change of the weights."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import datasets
import pytest
import torch
import transformers

from .._agreement import CPU, assert_agrees
from ..fixes import _tiny
from ..fixes.conftest import fresh_accelerate  # noqa: F401

_TEXTS = [
    " ".join(f"w{token}" for token in row[: 5 + place % 4]) + " "
    for place, row in enumerate(_tiny.tokens(12).clamp(min=3).tolist())
]
_CHATS = [[{"role": "user", "content": text}] for text in _TEXTS]
_PROMPTS = {"prompt": _TEXTS[:4]}
_PAIRS = _PROMPTS | {"chosen": _TEXTS[4:8], "rejected": _TEXTS[8:]}
_ANSWERS = [[{"role": "assistant", "content": text}] for text in _TEXTS]
_SAMPLING = {"max_completion_length": 6, "num_generations": 2}


def _first_word(completions: list[str], **others: Any) -> list[float]:
    return [float((text.split() or ["w0"])[0][1:]) for text in completions]


# For each trainer: its module, its data, its settings, and what else it is given.
_TRAINERS: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "SFT": ("trl", {"text": _TEXTS}, {}, {}),
    "DPO": ("trl", _PAIRS, {}, {}),
    "KTO": ("trl", _PROMPTS | {"completion": _TEXTS[4:8], "label": [True, False] * 2}, {}, {}),
    "Reward": ("trl", _PAIRS, {}, {}),
    "GRPO": ("trl", _PROMPTS, _SAMPLING, {"reward_funcs": _first_word}),
    "RLOO": ("trl", _PROMPTS, _SAMPLING, {"reward_funcs": _first_word}),
    "Distillation": ("trl", {"prompt": _CHATS}, {"max_completion_length": 6}, {"teacher_model": None}),
    "CPO": ("trl.experimental.cpo", _PAIRS, {"remove_unused_columns": False}, {}),
    "ORPO": ("trl.experimental.orpo", _PAIRS, {"remove_unused_columns": False}, {}),
    "GKD": (
        "trl.experimental.gkd",
        {"messages": [chat + answer for chat, answer in zip(_CHATS, _ANSWERS[::-1], strict=True)]},
        {"max_new_tokens": 6, "lmbda": 1.0},
        {"teacher_model": None},
    ),
    "OnlineDPO": (
        "trl.experimental.online_dpo",
        _PROMPTS,
        {"max_new_tokens": 6},
        {"reward_funcs": _first_word},
    ),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "checkpointing": {"gradient_checkpointing": True},
    "accumulation": {"gradient_accumulation_steps": 2},
    "lora": {},
    "bf16": {"bf16": True},
    "by_path": {},
}
_LOSSES = [
    *(("SFT", {"loss_type": name}) for name in ("nll", "dft")),
    *(("DPO", {"loss_type": [name]}) for name in ("hinge", "ipo", "robust", "apo_zero", "discopop", "aot")),
    *(("GRPO", {"loss_type": name}) for name in ("grpo", "dr_grpo", "bnpo", "cispo")),
    ("GRPO", {"beta": 0.1, "top_entropy_quantile": 0.5, "importance_sampling_level": "sequence"}),
    ("DPO", {"precompute_ref_log_probs": True}),
    ("SFT", {"packing": True, "max_length": 16}),
    ("SFT", {"padding_free": True, "max_length": None}),
    ("SFT", {"activation_offloading": True}),
]


@pytest.fixture(autouse=True)
def same_draws_everywhere(monkeypatch: pytest.MonkeyPatch) -> None:
    """Each device has random numbers of its own, so tokens are sampled on the CPU."""
    draw = torch.multinomial
    monkeypatch.setattr(
        torch, "multinomial", lambda odds, num_samples: draw(odds.cpu(), num_samples).to(odds.device)
    )


def _train(kind: str, device: torch.device, folder: Path, case: str, settings: dict[str, Any]) -> Any:
    home, columns, own_settings, given = _TRAINERS[kind]
    module = pytest.importorskip(home)
    if not hasattr(module, f"{kind}Trainer"):
        pytest.skip(f"this release has no {kind}Trainer in {home}")
    importlib.import_module("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    step = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    plain = {"bf16": False, "gradient_checkpointing": False, "use_cpu": device == CPU}
    config = getattr(module, f"{kind}Config")(str(folder), **step | quiet | plain | own_settings | settings)
    config._n_gpu = min(config.n_gpu, 1)  # the same batches whatever the number of cards
    _tiny.llama(initializer_range=0.1, pad_token_id=0, num_labels=1).save_pretrained(folder / "model")
    auto = "AutoModelForSequenceClassification" if kind == "Reward" else "AutoModelForCausalLM"
    model = getattr(transformers, auto).from_pretrained(folder / "model")
    if "teacher_model" in given:
        given = {"teacher_model": _tiny.llama(initializer_range=0.3)}
    if case == "lora":
        lora = pytest.importorskip("peft").LoraConfig(r=2, init_lora_weights=False)
        given = given | {"peft_config": lora}
    if case == "by_path":
        model.save_pretrained(model := folder / "model")
    tokenizer = _tiny.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    trainer = getattr(module, f"{kind}Trainer")(
        str(model) if case == "by_path" else model,
        args=config,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer,
        **given,
    )
    before = _tiny.weights(trainer.model)
    loss = trainer.train().training_loss
    assert trainer.model.device.type == device.type
    change = _tiny.weights(trainer.model) - before
    assert change.any()
    return loss, change


@pytest.mark.parametrize("case", _SETTINGS)
@pytest.mark.parametrize("kind", _TRAINERS)
def test_training(kind: str, case: str, device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        loss, change = _train(kind, device, tmp_path, case, _SETTINGS[case])
        return (loss, change / change.abs().max()) if case != "bf16" else (loss, change.norm())

    if case == "bf16":
        _tiny.needs_autocast(device, torch.bfloat16)
    assert_agrees(program, device, 0.1 if case == "bf16" else 5e-3)


@pytest.mark.parametrize(("kind", "settings"), _LOSSES, ids=lambda value: str(value).replace("'", ""))
def test_option(kind: str, settings: dict[str, Any], device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        # trl offloads from an accelerator alone.
        own = {} if device == CPU and "activation_offloading" in settings else settings
        loss, change = _train(kind, device, tmp_path, "plain", own)
        return loss, change / change.abs().max()

    assert_agrees(program, device, 5e-3)
