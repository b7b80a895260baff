"""Each model type computes on the device what it computes on the CPU."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pytest
import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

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


def _on_the_cpu(name: str) -> tuple[Any, _batches.Batch, Step]:
    """An untouched model, a batch that it takes, and what a copy of the model made of it."""
    problems = []

    @contextlib.contextmanager
    def noting_errors() -> Iterator[None]:
        try:
            yield
        except Exception as error:
            problems.append(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}")

    for style in _small.Style:
        torch.manual_seed(0)
        with noting_errors():
            model = _small.build(getattr(transformers, name), style)
            batches = list(_batches.candidates(model))
            if not batches:
                pytest.skip(f"{name} takes inputs that this suite cannot make")
            for batch in batches:
                with noting_errors():
                    step = _step(copy.deepcopy(model), batch, torch.device("cpu"))
                    assert step.gradients.isfinite().all(), "its gradients are not finite"
                    return model, batch, step
    pytest.skip(f"{name} does not run small on the CPU: {problems[0]}")


def _error(found: Tensor, expected: Tensor) -> float:
    assert found.shape == expected.shape
    is_ordinary = expected.abs() < 1e30  # masked logits would swamp the rest
    found, expected = found[is_ordinary].double(), expected[is_ordinary].double()
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


@pytest.mark.parametrize("name", _model_types())
def test_matches_the_cpu(name: str, device: torch.device) -> None:
    model, batch, expected = _on_the_cpu(name)
    found = _step(model, batch, device)
    if expected.drew_random_numbers:  # and the device's generator draws others
        assert found.gradients.isfinite().all()
        return
    for output, reference in zip(found.outputs, expected.outputs, strict=True):
        assert (error := _error(output, reference)) < _OUTPUT_TOLERANCE, f"an output is off by {error:.2%}"
    error = _error(found.gradients, expected.gradients)
    assert error < _GRADIENT_TOLERANCE, f"the gradients are off by {error:.2%}"
