"""distilgpt2 generates, fine-tunes, resumes and reports memory."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

from . import pretrained

# "The quick brown fox jumps over the lazy dog." in GPT-2's tokens.
SENTENCE = torch.tensor([464, 2068, 7586, 21831, 18045, 625, 262, 16931, 3290, 13])
SAMPLES = [{"input_ids": ids, "labels": ids} for ids in SENTENCE.unfold(0, 8, 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory: pytest.TempPathFactory) -> Path:
    if found := pretrained.locate():
        return found
    set_seed(0)
    random_model = tmp_path_factory.mktemp("model")
    GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=2, n_head=2, initializer_range=0.5)).save_pretrained(
        random_model
    )
    return random_model


def for_fine_tuning(folder: Path, device: torch.device) -> Any:
    """Only norms and biases learn: gradients still cross every layer, and the optimizer stays small."""
    model = GPT2LMHeadModel.from_pretrained(folder, use_cache=False).to(device).train()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    return model


def learned(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def trainer_for(model: Any, output: Path, **arguments: Any) -> Any:
    settings = TrainingArguments(
        str(output),
        per_device_train_batch_size=1,
        learning_rate=1e-2,
        save_strategy="no",
        report_to=[],
        use_cpu=model.device.type == "cpu",
        **arguments,
    )
    assert settings.device.type == model.device.type, f"Trainer would move the model to {settings.device}"
    return Trainer(model, settings, train_dataset=SAMPLES)


@pytest.mark.fix("hub-kernels")
def test_loads_onto_the_device_and_generates(folder: Path, device: torch.device) -> None:
    def continuation(model: Any) -> list[int]:
        prompt = SENTENCE[None, :4].to(model.device)
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, max_new_tokens=4, pad_token_id=0)[0].tolist()

    model = GPT2LMHeadModel.from_pretrained(folder, device_map={"": device})
    assert model.device.type == device.type
    assert continuation(model) == continuation(GPT2LMHeadModel.from_pretrained(folder))


@pytest.mark.fix("checkpoint-rng")
def test_fine_tunes_with_dropout_and_checkpointing(folder: Path, device: torch.device) -> None:
    model = for_fine_tuning(folder, device)
    ids = SENTENCE[None].to(device)

    def gradients() -> torch.Tensor:
        set_seed(1)
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        return torch.cat([parameter.grad.cpu() for parameter in learned(model)])

    assert model.config.resid_pdrop > 0
    plain = gradients()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    error = float((gradients() - plain).norm() / plain.norm())
    assert error < 1e-3, f"checkpointing changed the gradients by {error:.0%}"


class SaveAfterFirstStep(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_save = state.global_step == 1


@pytest.mark.fix("trainer-resume-rng")
def test_resumes_as_if_never_stopped(folder: Path, device: torch.device, tmp_path: Path) -> None:
    def update(checkpoint: Path | None) -> torch.Tensor:
        model = for_fine_tuning(folder, device)
        before = torch.cat(learned(model)).detach().cpu()
        trainer = trainer_for(model, tmp_path, max_steps=2, optim="sgd", lr_scheduler_type="constant")
        trainer.add_callback(SaveAfterFirstStep)
        # Trainer 4.46 cannot read its own random state back unless torch is told of these types.
        with allowing_numpy_arrays():
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return torch.cat(learned(model)).detach().cpu() - before

    unbroken = update(None)
    error = float((update(tmp_path / "checkpoint-1") - unbroken).norm() / unbroken.norm())
    assert error < 1e-3, f"the resumed run's update is {error:.0%} away from the unbroken run's"


def allowing_numpy_arrays() -> Any:
    reconstruct = numpy.empty(0).__reduce__()[0]
    types: list[Any] = [reconstruct, numpy.ndarray, numpy.dtype, type(numpy.dtype(numpy.uint32))]
    return torch.serialization.safe_globals(types) if torch.__version__ >= "2.6" else contextlib.nullcontext()


@pytest.mark.fix("trainer-memory-metrics")
def test_reports_memory(folder: Path, device: torch.device, tmp_path: Path) -> None:
    model = for_fine_tuning(folder, device)
    trainer = trainer_for(model, tmp_path, max_steps=1, skip_memory_metrics=False)
    metrics = trainer.train().metrics
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)

    saved = json.loads((tmp_path / "train_results.json").read_text())
    assert all(isinstance(value, int) for key, value in saved.items() if "_mem_" in key), saved
    assert "train_mem_cpu_alloc_delta" in saved
    if device.type != "cpu" and tells_its_memory(device):
        logits = 8 * model.config.vocab_size * 4
        assert saved.get("train_mem_gpu_peaked_delta", 0) >= logits, "the peak leaves out the logits"


def tells_its_memory(device: torch.device) -> bool:
    runtime = getattr(torch, device.type)
    return hasattr(runtime, "memory_allocated") or hasattr(runtime, "current_allocated_memory")


@pytest.mark.fix("trainer-tf32")
def test_trains_with_the_tf32_flag_of_most_recipes(
    folder: Path, device: torch.device, tmp_path: Path
) -> None:
    if device.type == "cpu":
        pytest.skip("the flag is for accelerators")
    model = for_fine_tuning(folder, device)
    try:
        loss = trainer_for(model, tmp_path, max_steps=1, tf32=True).train().training_loss
    finally:
        with contextlib.suppress(ValueError):
            trainer_for(model, tmp_path, tf32=False)  # the switch is the whole process's
    assert 0 < loss < 100
