"""Embedding, scoring and searching."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
import torch
from sentence_transformers import util

from .._agreement import assert_agrees, noise
from ._small import SENTENCES, load

_OPTIONS = [
    {},
    {"convert_to_tensor": True},
    {"normalize_embeddings": True},
    {"output_value": "token_embeddings"},
    {"truncate_dim": 8},
    {"prompt": "w5 w6 "},
    {"batch_size": 5},
]


@pytest.mark.parametrize("options", _OPTIONS, ids=lambda options: next(iter(options), "plain"))
def test_embeddings(options: dict[str, Any], device: torch.device, tmp_path: Path) -> None:
    assert_agrees(lambda on: load("SentenceTransformer", tmp_path, on).encode(SENTENCES, **options), device)


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_pooling(mode: str, device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        model = load("SentenceTransformer", tmp_path, device)
        model[1] = type(model[1])(32, pooling_mode=mode)
        return model.encode(SENTENCES)

    assert_agrees(program, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(dtype: torch.dtype, device: torch.device, tmp_path: Path) -> None:
    assert_agrees(
        lambda on: load("SentenceTransformer", tmp_path, on).to(dtype).encode(SENTENCES), device, 0.1
    )


def test_reranking(device: torch.device, tmp_path: Path) -> None:
    pairs = list(zip(SENTENCES, reversed(SENTENCES), strict=True))
    assert_agrees(lambda on: load("CrossEncoder", tmp_path, on).predict(pairs), device)


@pytest.mark.parametrize("kind", ["SentenceTransformer", "SparseEncoder", "MultiVectorEncoder"])
def test_similarity(kind: str, device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        model = load(kind, tmp_path, device)
        return model.similarity(model.encode_query(SENTENCES[:3]), model.encode_document(SENTENCES))

    assert_agrees(program, device)


def test_decoding_sparse_embeddings(device: torch.device, tmp_path: Path) -> None:
    def program(device: torch.device) -> Any:
        model = load("SparseEncoder", tmp_path, device)
        embeddings = model.encode(SENTENCES, max_active_dims=8)
        weights = [weight for row in model.decode(embeddings, top_k=3) for _, weight in row]
        return weights, model.sparsity(embeddings)["active_dims"]

    assert_agrees(program, device)


@pytest.mark.parametrize("name", ["cos_sim", "dot_score", "euclidean_sim", "manhattan_sim"])
def test_searching(name: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        queries, corpus = noise(3, 16).to(device), noise(40, 16, seed=1).to(device)
        return util.semantic_search(queries, corpus, corpus_chunk_size=16, score_function=getattr(util, name))

    assert_agrees(program, device)


def test_clustering(device: torch.device) -> None:
    points = noise(4, 16).repeat(5, 1) + noise(20, 16, seed=1) / 20

    def program(device: torch.device) -> Any:
        return sorted(map(sorted, util.community_detection(points.to(device), min_community_size=3)))

    assert_agrees(program, device)
