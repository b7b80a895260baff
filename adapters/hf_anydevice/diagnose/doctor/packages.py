"""Finds the installed packages from their files, because importing one may be what crashes."""

from __future__ import annotations

import importlib.metadata
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from .finding import Finding, problem
from .machine import Machine

CPU_INDEX = "https://download.pytorch.org/whl/cpu"


class TorchSource(NamedTuple):
    """The torch that a machine should have. With no index, it comes from PyPI."""

    requirement: str = "torch"
    index_url: str = ""


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None

    @property
    def kind(self) -> str:
        return "ROCm" if self.hip else "CUDA" if self.cuda else "CPU"

    @property
    def release(self) -> tuple[int, ...]:
        return release_of(self.version)


def release_of(version: str) -> tuple[int, ...]:
    """The major and the minor number, or an empty tuple if the text is not a version."""
    found = re.match(r"(\d+)(?:\.(\d+))?", version)
    return (int(found[1]), int(found[2] or 0)) if found else ()


def torch_build(machine: Machine) -> TorchBuild | None:
    spec = PathFinder.find_spec("torch", list(machine.search_path))
    if spec is None or spec.origin is None:
        return None
    version_file = Path(spec.origin).with_name("version.py")
    text = version_file.read_text(encoding="utf-8", errors="replace") if version_file.is_file() else ""
    fields = dict(re.findall(r"""^(\w+)(?::[^=\n]+)?\s*=\s*['"]([^'"\n]+)['"]""", text, re.MULTILINE))
    return TorchBuild(fields.get("__version__", "of unknown version"), fields.get("cuda"), fields.get("hip"))


def version_of(machine: Machine, package: str) -> str | None:
    for distribution in importlib.metadata.distributions(name=package, path=list(machine.search_path)):
        return distribution.version
    # Plug-ins that are built from source are often just put on the path.
    spec = PathFinder.find_spec(package, list(machine.search_path))
    return "of unknown version" if spec and spec.origin else None


def torch_wanted_by(plugin_version: str) -> str | None:
    """A plug-in is compiled against one torch, which its version names: `1.22.0+torch2.4.0`."""
    found = re.search(r"\+torch(\d+\.\d+(?:\.\d+)?)", plugin_version)
    return found[1] if found else None


def install_torch(machine: Machine, source: TorchSource) -> list[str]:
    return machine.installer.install(source.requirement, index=source.index_url)


def cpu_torch_for(plugin_version: str) -> TorchSource:
    wanted = torch_wanted_by(plugin_version)
    requirement = "torch" if wanted is None else f"torch=={wanted}{'.*' if wanted.count('.') == 1 else ''}"
    return TorchSource(requirement, CPU_INDEX)


def check_plugin_fits(machine: Machine, plugin: str, version: str) -> Iterator[Finding]:
    torch, wanted = torch_build(machine), torch_wanted_by(version)
    if torch is not None and wanted is not None and torch.release != release_of(wanted):
        yield problem(
            "plugin-torch",
            f"{plugin} {version} is built for torch {wanted}, and torch {torch.version} is installed.",
            *install_torch(machine, cpu_torch_for(version)),
        )
