import os

import platformdirs
import pytest

from interpreters import run_code

# Before torch loads. Its threads wait for each other by spinning, which is slow when every core is busy.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """Our folder in a cache that holds only what the simulator has compiled. Children use it too."""
    compiled = platformdirs.user_cache_path("hf-anydevice") / "simulator"
    compiled.mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache") / "hf-anydevice"
    folder.mkdir()
    (folder / "simulator").symlink_to(compiled)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.parent))
    return folder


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
