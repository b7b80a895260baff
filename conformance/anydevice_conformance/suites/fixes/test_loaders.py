"""Data loaders with workers that are spawned, as they are on macOS."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from ..sentence_transformers._small import SENTENCES, load


@pytest.fixture
def spawning() -> Iterator[None]:
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.fix("loader-workers", fails_with="RuntimeError: _share_.*only available on CPU")
@pytest.mark.parametrize("is_persistent", [False, True])
def test_data_on_the_device_comes_in_the_order_that_it_has_without_workers(
    is_persistent: bool, device: torch.device, spawning: None
) -> None:
    if device.type in ("cpu", "cuda", "mlu"):
        pytest.skip("is about devices whose tensors cannot be sent to another process")
    data = TensorDataset(torch.arange(8.0).to(device))

    def two_epochs(loader: DataLoader[tuple[torch.Tensor, ...]]) -> list[list[float]]:
        torch.manual_seed(0)
        return [batch.tolist() for _ in range(2) for (batch,) in loader]

    with_workers = DataLoader(data, 4, True, num_workers=1, timeout=60, persistent_workers=is_persistent)
    assert two_epochs(with_workers) == two_epochs(DataLoader(data, 4, True))


@pytest.mark.fix("sentence-transformers-workers", fails_with="AssertionError: no worker has started")
def test_sentences_are_prepared_by_workers(device: torch.device, tmp_path: Path, spawning: None) -> None:
    if device.type != "mps":
        pytest.skip("is about a Mac")
    library = pytest.importorskip("sentence_transformers", minversion="6.3")
    data = pytest.importorskip("datasets").Dataset.from_dict({"anchor": SENTENCES, "positive": SENTENCES})
    model = load("SentenceTransformer", tmp_path, device)
    settings = library.SentenceTransformerTrainingArguments(str(tmp_path), dataloader_num_workers=2)
    loader = library.SentenceTransformerTrainer(model, settings, data).get_train_dataloader()
    others = set(multiprocessing.active_children())
    batches = iter(loader)
    first = next(batches)
    assert set(multiprocessing.active_children()) - others, "no worker has started"
    assert sum(len(batch["anchor_input_ids"]) for batch in (first, *batches)) == len(SENTENCES)
