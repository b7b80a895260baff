import os

import pytest

from interpreters import run_code

# Before torch loads. Its threads wait for each other by spinning, which is slow when every core is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def vulkan():
    """The variables that choose the real torchvulkan."""
    probe = run_code(
        "import torchvulkan; raise SystemExit(3 * (not torchvulkan.is_available()))", status=None
    )
    if probe.returncode:
        reason = (
            "no Vulkan driver: `apt install mesa-vulkan-drivers`"
            if probe.returncode == 3
            else f"torchvulkan does not load: {probe.stderr.strip().splitlines()[-1:]}"
        )
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return {"HF_ANYDEVICE_DEVICE": "vulkan"}


@pytest.fixture(scope="session")
def ocl():
    """The variables that choose the simulated pytorch_ocl."""
    return {"HF_ANYDEVICE_SIMULATE": "ocl", "HF_ANYDEVICE_DEVICE": "ocl"}
