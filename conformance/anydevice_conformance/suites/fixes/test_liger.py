"""`use_liger_kernel=True` without Triton, against the plain loss on the CPU."""

from __future__ import annotations

import copy
import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

from . import _tiny

pytestmark = pytest.mark.fix("liger-loss", fails_with="ImportError: .*liger-kernel")
# Two chunks of rows, the second a short one.
_WORDS, _ROWS, _LENGTH = 2**15, 2, 264
_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def needs_a_device_without_liger(device: torch.device) -> None:
    _tiny.needs_accelerator(device)
    if importlib.util.find_spec("liger_kernel"):
        pytest.skip("Liger is installed")


def _soft_capped_and_tied() -> Any:
    shape = {"num_key_value_heads": 2, "head_dim": 4, "final_logit_softcapping": 0.5}
    config = transformers.Gemma2Config(vocab_size=_WORDS, initializer_range=0.3, **_SIZES, **shape)
    return transformers.Gemma2ForCausalLM(config)


def _adapter_on_the_head() -> Any:
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    config.task_type = "CAUSAL_LM"
    return peft.get_peft_model(_tiny.llama(vocab_size=_WORDS, **_SIZES), config)


def _trainer(model: Any, device: torch.device, folder: Path, **settings: Any) -> Any:
    step = {"max_steps": 1, "gradient_accumulation_steps": 2, "learning_rate": 1.0, "max_grad_norm": 0}
    trainer = _tiny.trainer(copy.deepcopy(model), device, folder, optim="sgd", **step, **settings)
    trainer.train_dataset = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(_LENGTH) < 15 * place, -100)}
        for place, row in enumerate(_tiny.tokens(2 * _ROWS, _LENGTH))
    ]
    return trainer


@pytest.mark.large
@pytest.mark.parametrize("build", [_soft_capped_and_tied, _adapter_on_the_head])
def test_a_step_is_the_plain_one_without_whole_logits(
    device: torch.device, tmp_path: Path, build: Any
) -> None:
    torch.manual_seed(0)
    model = build()
    chunked = _trainer(model, device, tmp_path, use_liger_kernel=True)
    with _tiny.LargestTensor() as largest:
        loss = chunked.train().training_loss
    assert largest.elements < _ROWS * (_LENGTH - 1) * _WORDS

    plain = _trainer(model, torch.device("cpu"), tmp_path)
    assert loss == pytest.approx(plain.train().training_loss, rel=1e-4)
    torch.testing.assert_close(_tiny.weights(chunked.model), _tiny.weights(plain.model), rtol=1e-3, atol=1e-5)


def test_predictions_still_get_their_logits(device: torch.device, tmp_path: Path) -> None:
    trainer = _tiny.trainer(_tiny.llama(), device, tmp_path, use_liger_kernel=True)
    loss, predicted = trainer.evaluate()["eval_loss"], trainer.predict(trainer.eval_dataset).predictions
    plain = _tiny.trainer(_tiny.llama(), device, tmp_path)
    assert loss == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-4)
    expected = _tiny.llama()(_tiny.tokens(16)[:4]).logits
    torch.testing.assert_close(torch.from_numpy(predicted), expected, rtol=1e-3, atol=1e-4)
    assert not trainer.model._forward_pre_hooks and not trainer.model.lm_head._forward_hooks
