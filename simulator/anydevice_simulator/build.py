"""Compile the C++ once per torch build, and keep what is slow to derive."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs
import torch

from .errors import SimulatorError

SOURCES = Path(__file__).with_name("csrc")


def cached(name: str, inputs: bytes, make: Callable[[Path], None]) -> Path:
    """The file that `make` writes, made once for this torch and these inputs, whoever asks first."""
    commit = torch.version.git_version.partition("+")[0]  # what follows names the simulated configuration
    digest = hashlib.sha256(f"{torch.__version__} {commit}".encode() + inputs)
    path = platformdirs.user_cache_path("hf-anydevice") / "simulator" / f"{digest.hexdigest()[:16]}-{name}"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock dies with its holder, and the rename hides whatever a killed holder left.
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                unfinished = path.with_name(f"{path.name}.unfinished")
                make(unfinished)
                unfinished.replace(path)
    except OSError as error:
        raise SimulatorError(
            f"cannot write the simulator's cache ({error}). Set XDG_CACHE_HOME to a writable folder."
        ) from error
    return path


def load(unit: str, optimization: str) -> None:
    """Load `csrc/<unit>.cpp` into this process."""
    inputs = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    library = cached(f"{unit}.so", inputs, lambda output: _compile(unit, optimization, output))
    torch.ops.load_library(str(library))


def compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise SimulatorError(f"cannot read CXX ({error}). Set it to a compiler's command.") from None
    if not shutil.which(command[0]):
        raise SimulatorError(
            f"the simulator needs a C++20 compiler, and {command[0]!r} was not found. Install one "
            "(Debian, Ubuntu: `sudo apt install g++`; Fedora: `sudo dnf install gcc-c++`), "
            "or name yours in CXX."
        )
    return command


def _compile(unit: str, optimization: str, output: Path) -> None:
    program = compiler()
    print(f"hf-anydevice: compiling the simulator's {unit}.cpp, once (about a minute)", file=sys.stderr)
    root = Path(torch.__file__).parent
    command = [
        *program,
        *("-std=c++20", optimization, "-DNDEBUG", "-shared", "-fPIC"),
        f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}",
        *("-isystem", str(root / "include"), str(SOURCES / f"{unit}.cpp"), "-o", str(output)),
        *(f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SimulatorError(
            f"{program[0]} could not compile the simulator, which needs C++20 (g++ 11 or later). "
            f"Name another compiler in CXX. It said:\n{result.stderr[-4000:]}"
        )
