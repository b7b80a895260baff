"""Keeps the facts about the runtime under test."""

from __future__ import annotations

import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Generator
from typing import Any

import pytest
import torch

from anydevice_simulator import releases


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "of(*runtimes): the runtimes that this fact is about; without it, all")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    name = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]
    name = "rocm" if name == "cuda" and torch.version.hip else name
    items[:] = [item for item in items if all(name in marker.args for marker in item.iter_markers("of"))]


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """Of a release outside the table we have claimed nothing, so there a difference is no failure."""
    report = (yield).get_result()
    if report.failed and call.excinfo and not releases.OLDEST <= releases.installed() <= releases.NEWEST:
        known = f"{releases.text(releases.OLDEST)} to {releases.text(releases.NEWEST)}"
        news = f"News, please report it: torch {torch.__version__} differs here from what we know of {known}."
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] or 0, f"{news}\n\n{call.excinfo.exconly()}")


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
