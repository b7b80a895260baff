"""Keeps one check's shared state from reaching the next."""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest


@pytest.fixture(autouse=True)
def fresh_accelerate() -> Iterator[None]:
    from accelerate.state import AcceleratorState, GradientState

    environment = dict(os.environ)  # older Trainers leave their precision here
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


@pytest.fixture
def old_trainers_can_resume(monkeypatch: pytest.MonkeyPatch) -> None:
    """Releases from before torch 2.6 cannot otherwise read their own random states, on any device."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
