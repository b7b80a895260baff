"""Trainer learns on the device what it learns on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import Trainer, TrainingArguments, set_seed

from ._families import FAMILIES, VOCABULARY

SAMPLES = [
    {"input_ids": ids, "labels": ids} for ids in (torch.arange(96) * 7 % (VOCABULARY - 3) + 3).view(12, 8)
]
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "adafactor": {"optim": "adafactor"},
    "adagrad": {"optim": "adagrad"},
    "unfused-adamw": {"optim": "adamw_torch"},
    "accumulation": {"gradient_accumulation_steps": 2},
    "checkpointing": {"gradient_checkpointing": True},
    "label-smoothing": {"label_smoothing_factor": 0.1},
    "emptied-cache": {"torch_empty_cache_steps": 1},
    "other-seeds": {"seed": 7, "data_seed": 3},
}


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # older releases leave it set
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def trainer_on(device: torch.device, folder: Path, **arguments: Any) -> Any:
    AcceleratorState._reset_state(reset_partial_state=True)
    set_seed(0)
    model = FAMILIES["llama"].model_class(FAMILIES["llama"].config(use_cache=False))
    defaults = {"max_steps": 4, "learning_rate": 1e-2, "save_strategy": "no", "logging_steps": 1}
    settings = TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        report_to=[],
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        **defaults | arguments,
    )
    settings._n_gpu = min(settings.n_gpu, 1)  # several cards would multiply the batch size
    assert settings.device.type == device.type, f"Trainer chose {settings.device}"
    return Trainer(model, settings, train_dataset=SAMPLES, eval_dataset=SAMPLES)


def losses(trainer: Any) -> list[float]:
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_gives_the_losses_of_the_cpu(recipe: str, device: torch.device, tmp_path: Path) -> None:
    expected = losses(trainer_on(torch.device("cpu"), tmp_path, **RECIPES[recipe]))
    assert losses(trainer_on(device, tmp_path, **RECIPES[recipe])) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)], ids=["bf16", "fp16"]
)
def test_mixed_precision_is_in_use(
    flag: str, dtype: torch.dtype, device: torch.device, tmp_path: Path
) -> None:
    if device.type == "cpu" and flag == "fp16":
        pytest.skip("Trainer has no float16 on the CPU")
    expected = losses(trainer_on(torch.device("cpu"), tmp_path))
    trainer = trainer_on(device, tmp_path, **{flag: True})
    seen = set()
    trainer.model.lm_head.register_forward_hook(lambda _module, _inputs, output: seen.add(output.dtype))
    assert losses(trainer) == pytest.approx(expected, abs=0.1)
    assert seen == {dtype}


@pytest.mark.parametrize("accumulation", [None, 1])
def test_predictions_are_those_of_the_cpu(
    accumulation: int | None, device: torch.device, tmp_path: Path
) -> None:
    expected = trainer_on(torch.device("cpu"), tmp_path).predict(SAMPLES)
    found = trainer_on(device, tmp_path, eval_accumulation_steps=accumulation).predict(SAMPLES)
    assert found.predictions == pytest.approx(expected.predictions, abs=1e-3)


def test_the_best_checkpoint_is_loaded_at_the_end(device: torch.device, tmp_path: Path) -> None:
    every_second_step = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    # Calling the higher loss better makes the earlier checkpoint the one to go back to.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_on(device, tmp_path, **every_second_step, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric, abs=1e-4)
