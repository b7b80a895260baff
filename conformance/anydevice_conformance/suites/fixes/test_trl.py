"""trl's trainers with the switches that save memory, against the CPU without them."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import pytest
import torch

from . import _tiny

_CPU = torch.device("cpu")


def _trainer(
    kind: str, device: torch.device, folder: Path, words: int = _tiny.VOCABULARY, **settings: Any
) -> Any:
    trl, datasets = pytest.importorskip("trl", minversion="1.20"), pytest.importorskip("datasets")
    texts = [
        " ".join(f"w{token}" for token in row) + " " for row in _tiny.tokens(6, 48).clamp(min=3).tolist()
    ]
    columns = {
        "SFT": {"text": texts},
        "DPO": {"prompt": texts[:2], "chosen": texts[2:4], "rejected": texts[4:]},
        "KTO": {"prompt": texts[:4], "completion": texts[2:], "label": [True, False] * 2},
    }
    step = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "sgd"}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    settings["model_init_kwargs"] = {"device_map": None}  # trl would spread it over the cards
    config = getattr(trl, f"{kind}Config")(
        str(folder), use_cpu=device == _CPU, **step | quiet | {"bf16": False} | settings
    )
    config._n_gpu = min(config.n_gpu, 1)
    _tiny.llama(vocab_size=words, initializer_range=0.1).save_pretrained(folder / "model")
    data = datasets.Dataset.from_dict(columns[kind])
    return getattr(trl, f"{kind}Trainer")(
        str(folder / "model"), args=config, train_dataset=data, processing_class=_tiny.tokenizer()
    )


def _assert_trains_as(trainer: Any, loss: float, plain: Any) -> None:
    assert loss == pytest.approx(plain.train().training_loss, rel=1e-3)
    torch.testing.assert_close(_tiny.weights(trainer.model), _tiny.weights(plain.model), rtol=1e-3, atol=1e-4)


@pytest.mark.fix("activation-offloading", fails_with="AttributeError: .*'Stream'")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_offloaded_activations_train_the_same(
    device: torch.device, tmp_path: Path, checkpointing: bool
) -> None:
    _tiny.needs_accelerator(device)
    trainer = _trainer(
        "SFT", device, tmp_path, activation_offloading=True, gradient_checkpointing=checkpointing
    )
    _assert_trains_as(trainer, trainer.train().training_loss, _trainer("SFT", _CPU, tmp_path))


@pytest.mark.large
@pytest.mark.fix("liger-loss-tiles", fails_with=r"assert \d+ <= .*\.elements")
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO"])
def test_ligers_switch_keeps_the_tiles_small(device: torch.device, tmp_path: Path, kind: str) -> None:
    _tiny.needs_accelerator(device)
    if importlib.util.find_spec("liger_kernel"):
        pytest.skip("Liger is installed")
    words = 80_000
    trainer = _trainer(kind, device, tmp_path, words, use_liger_kernel=True)
    with _tiny.LargestTensor() as largest:
        loss = trainer.train().training_loss
    assert largest.elements <= words * trainer.model.config.hidden_size  # the head's own size
    _assert_trains_as(trainer, loss, _trainer(kind, _CPU, tmp_path, words))
