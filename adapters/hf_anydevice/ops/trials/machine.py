"""All that a verdict depends on. It holds nothing about the user."""

from __future__ import annotations

import os
import platform
from typing import NamedTuple

import torch

from ... import _variables
from ...backends import Backend


class Machine(NamedTuple):
    backend: str
    chip: str
    system: str
    driver: str
    platform: str
    platform_build: str
    torch: str
    torch_build: str
    # Those that make torch, or us, choose other kernels.
    settings: str


def describe(backend: Backend, card: int) -> Machine:
    """Starts the driver."""
    settings = [f"{name}={os.environ[name]}" for name in backend.kernel_variables if name in os.environ]
    settings += [f"{name} on the CPU" for name in _variables.operators_on_cpu()]
    settings += ["deterministic"] * torch.are_deterministic_algorithms_enabled()
    return Machine(
        backend.name,
        *backend.hardware(card),
        platform.system(),
        f"{platform.release()} {platform.version()}",
        str(torch.__version__),
        torch.version.git_version,
        ", ".join(settings),
    )
