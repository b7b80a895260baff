"""Stand-ins for vendors' plug-ins. Each is in `<profile>_site`, which only its profile puts on the path."""

from __future__ import annotations

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from .errors import SimulatorError

PACKAGES = {"mlu": "torch_mlu", "ocl": "pytorch_ocl"}


def _site(profile: str) -> str:
    return str(Path(__file__).with_name(f"{profile}_site"))


def reveal(profile: str) -> None:
    if profile in PACKAGES and _site(profile) not in sys.path:
        sys.path.append(_site(profile))


def refuse_real_plug_in(profile: str) -> None:
    elsewhere = [entry for entry in sys.path if entry != _site(profile)]
    if profile in PACKAGES and (found := PathFinder.find_spec(PACKAGES[profile], elsewhere)) and found.loader:
        raise SimulatorError(
            f"a real {found.name} is installed ({found.origin}). "
            f"Simulate {profile} in an environment without it."
        )
