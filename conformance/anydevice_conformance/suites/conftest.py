"""What every check is given."""

from __future__ import annotations

import os

import pytest
import torch


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fix(name): the fix that makes this check pass")


@pytest.fixture(scope="session")
def device() -> torch.device:
    """The device under test, which the runner names by its torch type."""
    return torch.empty(0, device=os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]).device
