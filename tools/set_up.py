"""Makes the virtual environment of `make demo` or `make test`: `python tools/set_up.py demo|test FOLDER`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TORCH = "2.13.0"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
REQUIREMENTS = {"demo": ["line-n.txt"], "test": ["line-n.txt", "test.txt", "lint.txt"]}
DESCRIBE_TORCH = f"""
import importlib.util, pathlib, torch
has_plugin = any(map(importlib.util.find_spec, ["torch_mlu", "pytorch_ocl"]))
has_device = has_plugin or torch.backends.mps.is_available() or torch.cuda.is_available()
is_cpu_build = not (has_plugin or torch.backends.cuda.is_built() or torch.backends.mps.is_built())
suits_simulator = is_cpu_build and torch.__version__.startswith("{TORCH}")
print("device" if has_device else "simulator" if suits_simulator else "neither")
print(pathlib.Path(torch.__file__).parent.parent)
"""


def main(purpose: str, folder: Path) -> None:
    suits, packages = installed_torch()
    has_device = suits == "device" or sys.platform == "darwin"
    if purpose == "test" or not has_device:
        require_what_the_simulator_needs()
    venv.create(folder, with_pip=True, clear=True)
    pip = [str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if suits == "simulator" or (suits == "device" and purpose == "demo"):
        print(f"Using the torch in {packages}", flush=True)
        # Named to sort last, so that this environment's own packages win.
        site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (site / "zz_installed_torch.pth").write_text(packages, encoding="utf-8")
    else:
        print(f"Installing torch {TORCH}", flush=True)
        install_torch(pip)
    print("Installing hf-anydevice and the libraries", flush=True)
    files = [f"--requirement={ROOT / 'requirements' / name}" for name in REQUIREMENTS[purpose]]
    subprocess.run([*pip, *files, "--editable", f"{ROOT}[conformance,simulator]"], check=True)


def installed_torch() -> tuple[str, str]:
    """What this Python's own torch is good for, and where it is."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_ANYDEVICE")}
    command = [sys.executable, "-c", DESCRIBE_TORCH]
    asked = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if asked.returncode:
        return "neither", ""
    suits, packages = asked.stdout.splitlines()[-2:]
    return suits, packages


def require_what_the_simulator_needs() -> None:
    if sys.platform != "linux":
        sys.exit("The simulator runs on Linux only. `make demo` tries this machine's own device.")
    if not shutil.which(compiler := os.environ.get("CXX", "c++").split()[0]):
        sys.exit(
            f"The simulator needs a C++ compiler, and there is no `{compiler}`. "
            "Debian and Ubuntu: `sudo apt install g++`. Fedora: `sudo dnf install gcc-c++`."
        )


def install_torch(pip: list[str]) -> None:
    if sys.platform != "linux":
        subprocess.run([*pip, f"torch=={TORCH}"], check=True)
        return
    # PyPI's Linux wheel is the CUDA build. Ask torch's own index only if pip's sources lack the CPU one.
    wanted = f"torch=={TORCH}+cpu"
    if subprocess.run([*pip, wanted], capture_output=True, check=False).returncode:
        subprocess.run([*pip, wanted, "--extra-index-url", CPU_WHEELS], check=True)


if __name__ == "__main__":
    try:
        main(sys.argv[1], Path(sys.argv[2]))
    except subprocess.CalledProcessError:
        sys.exit("Set-up failed: pip's message is above.")
