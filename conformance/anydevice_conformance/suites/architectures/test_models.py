"""Each model type computes on the device what it computes on the CPU."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from ... import files
from . import _batches, _small

# A model type is tested with the first of these heads that it has.
_HEADS = {
    "MODEL_FOR_CTC": "speech",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ": "speech",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT": "vision-language",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM": "sequence to sequence",
    "MODEL_FOR_MASKED_LM": "masked language",
    "MODEL_FOR_CAUSAL_LM": "causal language",
    "MODEL_FOR_SEMANTIC_SEGMENTATION": "vision",
    "MODEL_FOR_OBJECT_DETECTION": "vision",
    "MODEL_FOR_DEPTH_ESTIMATION": "vision",
    "MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION": "vision-language",
    "MODEL_FOR_IMAGE_CLASSIFICATION": "vision",
    "MODEL": "other",
}
# Relative to the size of the whole. Loose enough for TF32 convolutions, which some devices use by default.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 5e-3, 2e-2


def _model_types() -> list[Any]:
    found: dict[str, Any] = {}
    for head, feature in _HEADS.items():
        for model_type, names in getattr(modeling_auto, f"{head}_MAPPING_NAMES", {}).items():
            name = names if isinstance(names, str) else names[0]
            found.setdefault(
                model_type, pytest.param(name, id=model_type, marks=pytest.mark.feature(feature))
            )
    return [found[model_type] for model_type in sorted(found)]


class Step(NamedTuple):
    outputs: list[Tensor]
    gradients: Tensor
    drew_random_numbers: bool


class Reference(NamedTuple):
    style: _small.Style
    model: Any  # untouched: the step was made by a copy
    batch: _batches.Batch
    step: Step


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.numel():
            yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for entry in value.values() if isinstance(value, Mapping) else value:
            yield from _floats(entry)


def _step(model: Any, batch: _batches.Batch, device: torch.device) -> Step:
    model.to(device)
    state = torch.get_rng_state()
    inputs = {name: v.to(device, copy=True) if isinstance(v, Tensor) else v for name, v in batch.items()}
    outputs = list(_floats(model(**inputs)))[:2]
    # Uneven weights, since a plain sum has no gradient through a normalization.
    weighted = [
        (output * torch.arange(output.numel()).cos().view(output.shape).to(output.device)).sum()
        for output in outputs
        if output.requires_grad
    ]
    torch.stack([term.float() for term in weighted]).sum().backward()
    gradients = [p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None]
    drew = not torch.equal(state, torch.get_rng_state())
    return Step([output.detach().cpu() for output in outputs], torch.cat(gradients), drew)


def _attempts(name: str, styles: Iterable[_small.Style]) -> Iterator[Reference | str]:
    """For each way of shrinking and feeding the model, its step on the CPU or what stopped that."""
    for style in styles:
        torch.manual_seed(0)
        try:
            model = _small.build(getattr(transformers, name), style)
            batches = list(_batches.candidates(model))
        except Exception as error:
            yield _summary(error)
            continue
        if not batches:
            yield "it takes inputs that this suite cannot make"
            return
        for batch in batches:
            try:
                step = _step(copy.deepcopy(model), batch, torch.device("cpu"))
                assert step.gradients.isfinite().all(), "its gradients are not finite"
                assert any(output.abs().max() > 1e-12 for output in step.outputs), "its outputs are zero"
                yield Reference(style, model, batch, step)
            except Exception as error:
                yield _summary(error)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _search(name: str, styles: Iterable[_small.Style]) -> Reference | str:
    problems = []
    for attempt in _attempts(name, styles):
        if isinstance(attempt, Reference):
            return attempt
        problems.append(attempt)
    return problems[0]


def _reference(name: str) -> Reference:
    """The search takes half the time, so the CPU's lane leaves its answer for the others."""
    scratch = os.environ.get("ANYDEVICE_CONFORMANCE_SCRATCH")
    note = Path(scratch, name) if scratch else None
    answer = note.read_text(encoding="utf-8") if note and note.exists() else None
    if answer and answer in _small.Style.__members__:
        found = _search(name, [_small.Style[answer]])
        assert isinstance(found, Reference), f"it ran on the CPU in another process, but not here: {found}"
        return found
    found = answer or _search(name, _small.Style)
    if note and os.environ["ANYDEVICE_CONFORMANCE_DEVICE"] == "cpu":
        files.write_atomically(note, (found if isinstance(found, str) else found.style.name).encode())
    if isinstance(found, str):
        pytest.skip(f"{name} does not run small on the CPU: {found}")
    return found


def _error(found: Tensor, expected: Tensor) -> float:
    assert found.shape == expected.shape
    is_ordinary = expected.abs() < 1e30  # masked logits would swamp the rest
    found, expected = found[is_ordinary].double(), expected[is_ordinary].double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


@pytest.mark.parametrize("name", _model_types())
def test_matches_the_cpu(name: str, device: torch.device) -> None:
    _, model, batch, expected = _reference(name)
    found = _step(model, batch, device)
    if expected.drew_random_numbers:  # and the device's generator draws others
        assert found.gradients.isfinite().all()
        return
    for output, reference in zip(found.outputs, expected.outputs, strict=True):
        assert (error := _error(output, reference)) < _OUTPUT_TOLERANCE, f"an output is off by {error:.2%}"
    error = _error(found.gradients, expected.gradients)
    assert error < _GRADIENT_TOLERANCE, f"the gradients are off by {error:.2%}"
