"""Two steps with each kind of loss."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import datasets
import pytest
import sentence_transformers
import torch

from .._agreement import CPU, assert_agrees
from ..fixes import _tiny
from ..fixes.conftest import fresh_accelerate  # noqa: F401
from ._small import SENTENCES, load

_PAIRS = {"anchor": SENTENCES[:8], "positive": SENTENCES[8:16]}
_TRIPLETS = _PAIRS | {"negative": SENTENCES[16:]}
_SCORED = _PAIRS | {"score": [place / 8 for place in range(8)]}
_LABELLED = _PAIRS | {"label": [0, 1] * 4}
_CLASSES = {"sentence": SENTENCES[:8], "label": [0, 1] * 4}
_LOSSES: dict[str, dict[str, Any]] = {
    "SentenceTransformer": {
        **dict.fromkeys(("AnglELoss", "CoSENTLoss", "CosineSimilarityLoss"), _SCORED),
        **dict.fromkeys(
            ("BatchAllTripletLoss", "BatchHardTripletLoss", "BatchSemiHardTripletLoss"), _CLASSES
        ),
        **dict.fromkeys(("ContrastiveLoss", "OnlineContrastiveLoss"), _LABELLED),
        **dict.fromkeys(("MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"), _PAIRS),
        **dict.fromkeys(("GISTEmbedLoss", "CachedGISTEmbedLoss", "MatryoshkaLoss"), _PAIRS),
        "MarginMSELoss": _TRIPLETS | {"score": _SCORED["score"]},
        "TripletLoss": _TRIPLETS,
    },
    "CrossEncoder": {
        **dict.fromkeys(("BinaryCrossEntropyLoss", "MSELoss"), _SCORED),
        **dict.fromkeys(("MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"), _PAIRS),
    },
    "SparseEncoder": {"SpladeLoss": _PAIRS},
}
_HOMES = {"SentenceTransformer": "sentence_transformer", "CrossEncoder": "cross_encoder"}


def _loss(kind: str, name: str, model: Any, folder: Path, device: torch.device) -> Any:
    losses = pytest.importorskip(f"sentence_transformers.{_HOMES.get(kind, 'sparse_encoder')}.losses")
    options: dict[str, Any] = {"mini_batch_size": 2} if name.startswith("Cached") else {}
    if "GIST" in name:
        options["guide"] = load(kind, folder / "guide", device)
    elif name == "MatryoshkaLoss":
        options |= {"loss": losses.MultipleNegativesRankingLoss(model), "matryoshka_dims": [32, 8]}
    elif name == "SpladeLoss":
        inner = losses.SparseMultipleNegativesRankingLoss(model)
        options |= {"loss": inner, "document_regularizer_weight": 0.1}
    elif kind == "CrossEncoder" and "Negatives" in name:
        options["num_negatives"] = None  # all of them, so that none is drawn
    return getattr(losses, name)(model, **options)


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in _LOSSES for name in _LOSSES[kind]])
def test_loss(kind: str, name: str, device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        importlib.import_module("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
        model = load(kind, tmp_path, device)
        step = {"max_steps": 2, "per_device_train_batch_size": 8, "learning_rate": 0.1, "optim": "sgd"}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = getattr(sentence_transformers, f"{kind}TrainingArguments")(
            str(tmp_path), use_cpu=device == CPU, **step, **quiet
        )
        arguments._n_gpu = min(arguments.n_gpu, 1)  # the same batches whatever the number of cards
        trainer = getattr(sentence_transformers, f"{kind}Trainer")(
            model,
            arguments,
            datasets.Dataset.from_dict(_LOSSES[kind][name]),
            loss=_loss(kind, name, model, tmp_path, device),
        )
        before = _tiny.weights(model)
        loss = trainer.train().training_loss
        change = _tiny.weights(model) - before
        return loss, change / change.abs().max()

    assert_agrees(program, device, 5e-3)


def test_a_cached_loss_replays_its_dropout(device: torch.device, tmp_path: Path) -> None:
    model = load("SentenceTransformer", tmp_path, CPU, dropout=0.3).to(device).train()
    loss = _loss("SentenceTransformer", "CachedMultipleNegativesRankingLoss", model, tmp_path, device)
    seen: list[torch.Tensor] = []
    model[1].register_forward_hook(lambda _, __, output: seen.append(output["sentence_embedding"].cpu()))
    move = sentence_transformers.util.batch_to_device
    loss([move(model.tokenize(texts), device) for texts in _PAIRS.values()], None).backward()
    first, second = torch.stack(seen).chunk(2)
    torch.testing.assert_close(second, first)
