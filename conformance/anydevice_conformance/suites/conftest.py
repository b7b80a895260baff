"""What every check is given."""

from __future__ import annotations

import importlib
import os

import pytest
import torch


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "fix(name, fails_with=None, tox=None): the fix that this check is about, a regular expression for "
        "the failure without it, and the tox environment that shows the failure if `make test` cannot",
    )
    config.addinivalue_line("markers", "feature(name): the dashboard's row, in place of the file's name")
    config.addinivalue_line("markers", "large: too slow for a software renderer, where the runner skips it")


@pytest.fixture(scope="session")
def device() -> torch.device:
    """The device under test, which the runner names by its torch type."""
    name = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]
    if name == "mlu":
        importlib.import_module("torch_mlu")  # not every release is loaded by torch
    return torch.empty(0).to(name).device
