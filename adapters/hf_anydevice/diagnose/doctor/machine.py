"""The machine as its files describe it. Nothing here loads a driver or imports torch."""

from __future__ import annotations

import ctypes
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..._installer import Installer, Pip, installer

_LIBRARY_FOLDERS = ("/lib*", "/usr/lib*", "/usr/lib/*-linux-gnu", "/usr/local/lib*", "/opt/rocm*/lib")
# PCI classes: display controllers and processing accelerators.
_COMPUTING_CLASSES = ("0x03", "0x12")


@dataclass(frozen=True)
class Machine:
    system: str
    processor: str
    macos: str = ""
    is_under_rosetta: bool = False
    root: Path = Path("/")
    # Where Python looks for packages.
    search_path: Sequence[str] = field(default_factory=lambda: list(sys.path))
    installer: Installer = field(default_factory=Pip)
    prefix: str = sys.prefix

    @classmethod
    def this(cls) -> Machine:
        if platform.system() == "Darwin":
            return cls(
                "Darwin", platform.machine(), _macos_version(), _is_translated(), installer=installer()
            )
        return cls(platform.system(), platform.machine(), installer=installer())

    def path(self, name: str) -> Path:
        return self.root / name.lstrip("/") if name.startswith("/") else Path(name)

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))  # noqa: PTH110  (Path.exists raises behind a closed folder)

    def read(self, name: str) -> str:
        """A file that is absent or unreadable, such as a hidden GPU's in a container, counts as empty."""
        try:
            return self.path(name).read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError:
            return ""

    def find(self, pattern: str) -> list[str]:
        found = self.root.glob(pattern.lstrip("/"))
        return sorted(f"/{path.relative_to(self.root).as_posix()}" for path in found)

    def can_use(self, device_file: str) -> bool:
        return os.access(self.path(device_file), os.R_OK | os.W_OK)

    def has_library(self, file_name: str) -> bool:
        folders = [folder for pattern in _LIBRARY_FOLDERS for folder in self.find(pattern)]
        folders += [*library_path(), f"{self.prefix}/lib"]
        return any(self.has(f"{folder}/{file_name}") for folder in folders)

    def has_card_from(self, pci_vendor: str) -> bool:
        return any(
            self.read(f"{slot}/vendor") == pci_vendor
            and self.read(f"{slot}/class").startswith(_COMPUTING_CLASSES)
            for slot in self.find("/sys/bus/pci/devices/*")
        )

    @property
    def is_container(self) -> bool:
        return (
            self.has("/.dockerenv")
            or self.has("/run/.containerenv")
            or "KUBERNETES_SERVICE_HOST" in os.environ
        )

    @property
    def is_wsl(self) -> bool:
        return self.has("/dev/dxg")

    def describe(self) -> str:
        name = f"macOS {self.macos}" if self.macos else self.system
        for line in self.read("/etc/os-release").splitlines():
            if line.startswith("PRETTY_NAME="):
                name = line.partition("=")[2].strip('"')
        settings = {"Rosetta": self.is_under_rosetta, "WSL": self.is_wsl, "container": self.is_container}
        return ", ".join([name, self.processor, *(setting for setting, holds in settings.items() if holds)])


def library_path() -> list[str]:
    return [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]


def _macos_version() -> str:
    # `platform.mac_ver` answers 10.16 in a Python that was built with an old SDK.
    command = ["/usr/bin/sw_vers", "-productVersion"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _is_translated() -> bool:
    # Only this process can answer: a child may run natively. The key is absent on Intel, which leaves the 0.
    answer = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(answer))
    ctypes.CDLL(None).sysctlbyname(
        b"sysctl.proc_translated", ctypes.byref(answer), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return answer.value == 1
