"""The tool that manages this environment, and the lines to type for it. Every message takes them from here.

The lines hold no path, so that a report is fit to paste. None names hf-anydevice as something to fetch,
because that name on PyPI is not ours.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

# Their builds on conda-forge depend on its torch, so they are taken from there only beside that one.
_ON_CONDA_FORGE = {"accelerate", "diffusers", "peft", "sentence-transformers", "transformers"}


class Installer:
    """Each method gives lines for the user to type in order, with the environment activated."""

    name: str

    def install(self, *requirements: str, index: str = "") -> list[str]:
        raise NotImplementedError

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        """Installs it even if the torch that is there meets the requirement."""
        raise NotImplementedError

    def reinstall_this_package(self) -> list[str]:
        raise NotImplementedError

    def check(self) -> list[str]:
        """Lists the packages whose requirements are not met."""
        return ["uv pip check"]


@dataclass(frozen=True)
class Pip(Installer):
    python: str = "python"
    is_missing: bool = False

    name = "pip"

    def install(self, *requirements: str, index: str = "") -> list[str]:
        return self._pip(f"install {index and f'--index-url {index} '}{_quoted(requirements)}")

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        return [*self._pip("uninstall --yes torch"), self.install(requirement, index=index)[-1]]

    def reinstall_this_package(self) -> list[str]:
        return self._pip("install --force-reinstall --no-deps .")

    def check(self) -> list[str]:
        return self._pip("check")

    def _pip(self, arguments: str) -> list[str]:
        return [self._get_pip()] * self.is_missing + [f"{self.python} -m pip {arguments}"]

    def _get_pip(self) -> str:
        return f"{self.python} -m ensurepip"


@dataclass(frozen=True)
class Conda(Pip):
    """The vendors' builds of torch and most other packages come from pip here too."""

    name: str = "conda"
    # conda's packages that make up the installed torch. If pip removed them, conda would still list them.
    torch_packages: tuple[str, ...] = ()

    def install(self, *requirements: str, index: str = "") -> list[str]:
        if self.torch_packages and _ON_CONDA_FORGE.issuperset(requirements):
            return [f"{self.name} install --channel conda-forge {_quoted(requirements)}"]
        lines = super().install(*requirements, index=index)
        if self.torch_packages and any(re.match(r"torch\b", each) for each in requirements):
            lines.insert(0, f"{self.name} remove --force {_quoted(self.torch_packages)}")
        return lines

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        if self.torch_packages:
            return self.install(requirement, index=index)
        return super().replace_torch(requirement, index)

    def _get_pip(self) -> str:
        return f"{self.name} install --channel conda-forge pip"


class UvPip(Installer):
    name = "uv"

    def install(self, *requirements: str, index: str = "") -> list[str]:
        return [f"uv pip install {index and f'--index-url {index} '}{_quoted(requirements)}"]

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        return ["uv pip uninstall torch", *self.install(requirement, index=index)]

    def reinstall_this_package(self) -> list[str]:
        return ["uv pip install --reinstall-package hf-anydevice ."]


class UvProject(Installer):
    """The next `uv run` or `uv sync` would undo whatever pyproject.toml does not ask for."""

    name = "uv project"

    def install(self, *requirements: str, index: str = "") -> list[str]:
        return [f"uv add {index and f'--index torch={index} '}{_quoted(requirements)}"]

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        return [f"{line} --reinstall-package torch" for line in self.install(requirement, index=index)]

    def reinstall_this_package(self) -> list[str]:
        return ["uv sync --upgrade-package hf-anydevice --reinstall-package hf-anydevice"]


class UvRun(Installer):
    """uv made the environment for one command, so the options go into that command, whose rest is `...`."""

    name = "uv run"

    def install(self, *requirements: str, index: str = "") -> list[str]:
        options = " ".join(f"--with {_quoted((each,))}" for each in requirements)
        return [f"uv run {index and f'--index {index} '}{options} ..."]

    def replace_torch(self, requirement: str, index: str = "") -> list[str]:
        # Otherwise uv is content with the torch of the environment beneath.
        [line] = self.install(requirement, index=index)
        return [line.replace("uv run", "uv run --isolated")]

    def reinstall_this_package(self) -> list[str]:
        return ["uv run --refresh-package hf-anydevice ..."]

    def check(self) -> list[str]:
        return []  # uv has just resolved them


def installer() -> Installer:
    # setuptools takes `importlib.util.find_spec("pip")` for pip's start, and can then no longer be imported.
    return installer_of(Path(sys.executable), Path(sys.prefix), PathFinder.find_spec("pip") is not None)


def install_line(*requirements: str) -> str:
    """For a message that has room for one line. Windows' own PowerShell has no `&&`."""
    return "; ".join(installer().install(*requirements))


def installer_of(executable: Path, prefix: Path, has_pip: bool) -> Installer:
    if (prefix / "conda-meta").is_dir():
        return _conda(prefix / "conda-meta", has_pip)
    # Other tools have uv make their environments too, and their users may have no `uv` to type.
    if re.search(r"^uv *=", _read(prefix / "pyvenv.cfg"), re.MULTILINE) and (_has_uv() or not has_pip):
        if (prefix.parent.parent / "CACHEDIR.TAG").is_file():
            return UvRun()
        return UvProject() if _belongs_to_a_uv_project(prefix) else UvPip()
    # Outside a virtual environment, a Mac has no command called `python`.
    python = "python" if shutil.which("python", path=executable.parent) else executable.name
    return Pip(python, is_missing=not has_pip)


def _conda(records: Path, has_pip: bool) -> Conda:
    programs = re.findall(
        r"^# cmd: (?:\S*[/\\])?(conda|mamba|micromamba)\b", _read(records / "history"), re.M
    )
    installed = {record.stem.rsplit("-", 2)[0] for record in records.glob("*.json")}
    return Conda(
        is_missing=not has_pip,
        name=programs[-1] if programs else "conda",
        torch_packages=tuple(name for name in ("pytorch", "libtorch") if name in installed),
    )


def _has_uv() -> bool:
    return "UV" in os.environ or shutil.which("uv") is not None


def _belongs_to_a_uv_project(prefix: Path) -> bool:
    name = os.environ.get("UV_PROJECT_ENVIRONMENT") or ".venv"
    return any(
        (folder / "uv.lock").is_file() and (folder / name).resolve() == prefix.resolve()
        for folder in (prefix.parent, Path.cwd(), *Path.cwd().parents)
    )


def _quoted(requirements: tuple[str, ...]) -> str:
    """Double quotes serve every shell, Windows' too. A wheel's name stays bare, for its `*` to expand."""
    return " ".join(f'"{each}"' if re.search(r"[<>=\[]", each) else each for each in requirements)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
