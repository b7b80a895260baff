"""One unchanged script, on the real torchvulkan and on the simulated pytorch_ocl."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from interpreters import run

SCRIPT = Path(__file__).with_name("training_script.py")
# transformers 4.46 cannot read its own random state on torch 2.6 or later, on any device.
OLD_CHECKPOINTS = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if version("transformers") < "4.47" else {}


@pytest.fixture(scope="module", params=["vulkan", "ocl"])
def plugin(request):
    return request.param


@pytest.fixture(scope="module")
def seen(request, plugin, tmp_path_factory):
    folder = tmp_path_factory.mktemp(plugin)
    run(SCRIPT, folder, **request.getfixturevalue(plugin), **OLD_CHECKPOINTS)
    return json.loads((folder / "seen.json").read_text())


def test_it_trains_on_the_device_with_the_cpus_loss(seen, plugin):
    assert (seen["device"]["device"], seen["cpu"]["device"]) == (plugin, "cpu")
    assert len(seen["cpu"]["losses"]) == 4
    assert seen["device"]["losses"] == pytest.approx(seen["cpu"]["losses"], abs=2e-4)


def test_generate_gives_the_cpus_tokens(seen):
    assert len(seen["cpu"]["tokens"][0]) == 11
    assert seen["device"]["tokens"] == seen["cpu"]["tokens"]


def test_it_resumes_exactly_with_dropout_and_checkpointing(seen):
    assert seen["unbroken"]["weights"] != seen["device"]["weights"], "dropout had no effect"
    assert seen["resumed"] == seen["unbroken"]


def test_accelerator_restores_the_generator(seen):
    after_save, after_load = seen["draws"]
    assert after_load == after_save


@pytest.mark.slow
def test_without_the_fixes_it_crashes_or_stays_on_the_cpu(vulkan, tmp_path):
    stock = run(SCRIPT, tmp_path, status=None, HF_ANYDEVICE="0", **vulkan, **OLD_CHECKPOINTS)
    if stock.returncode:
        assert "not a DeviceAllocator" in stock.stderr
    else:
        assert json.loads((tmp_path / "seen.json").read_text())["device"]["device"] == "cpu"
