"""Each family's outputs and gradients."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest
import torch

from .._agreement import assert_agrees
from . import _small

pytestmark = pytest.mark.parametrize("name", _small.MODELS)


def test_forward_and_backward(name: str, device: torch.device) -> None:
    def program(device: torch.device) -> Any:
        model = _small.model(name).to(device)
        output = _small.call(model, device)
        output.square().mean().backward()
        return output, [weight.grad for weight in model.parameters() if weight.grad is not None]

    assert_agrees(program, device)


@torch.no_grad()
def test_loading_onto_the_device(name: str, device: torch.device, tmp_path: Path) -> None:
    saved = _small.model(name)
    saved.save_pretrained(tmp_path)

    def program(device: torch.device) -> Any:
        return _small.call(type(saved).from_pretrained(tmp_path, device_map={"": device}), device)

    assert_agrees(program, device)
