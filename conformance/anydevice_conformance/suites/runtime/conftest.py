"""Keeps the facts about the runtime under test."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import pytest
import torch


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "of(*runtimes): the runtimes that this fact is about; without it, all")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    name = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]
    name = "rocm" if name == "cuda" and torch.version.hip else name
    items[:] = [item for item in items if all(name in marker.args for marker in item.iter_markers("of"))]


@pytest.fixture
def runtime(device: torch.device) -> Any:
    return getattr(torch, device.type)


@pytest.fixture
def in_new_process(device: torch.device) -> Callable[..., str]:
    """Runs code that finds `torch` and `DEVICE` there, and gives the last line that it prints."""

    def run(code: str, **variables: str) -> str:
        plug_in = "import torch_mlu\n" if device.type == "mlu" else ""
        program = f"import os, torch\n{plug_in}DEVICE = {device.type!r}\n{textwrap.dedent(code)}"
        finished = subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.splitlines()[-1]

    return run
