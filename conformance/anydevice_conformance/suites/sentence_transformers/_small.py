"""A small encoder on disk, and sentences for it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
import torch
import transformers

from .._agreement import CPU
from ..fixes import _tiny

SENTENCES = [
    " ".join(f"w{token}" for token in row[: 4 + place % 5])
    for place, row in enumerate(_tiny.tokens(24).clamp(min=3).tolist())
]
_HEADS = {"CrossEncoder": "BertForSequenceClassification", "SparseEncoder": "BertForMaskedLM"}


def load(kind: str, folder: Path, device: torch.device, dropout: float = 0.0) -> Any:
    """Names no device but the CPU, as users do."""
    library = pytest.importorskip("sentence_transformers")
    if not hasattr(library, kind):
        pytest.skip(f"this release has no {kind}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    chance = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    config = transformers.BertConfig(vocab_size=_tiny.VOCABULARY, num_labels=1, **sizes, **chance)
    getattr(transformers, _HEADS.get(kind, "BertModel"))(config).save_pretrained(folder)
    _tiny.tokenizer().save_pretrained(folder)
    model = getattr(library, kind)(str(folder), device="cpu" if device == CPU else None)
    assert model.device.type == device.type
    return model
