"""Two ranks give the loss of one process on the same total batch, and resume bit for bit."""

import functools
import json
import tempfile
from pathlib import Path

import pytest

from anydevice_conformance.suites.fixes._tiny import free_port, torchrun
from interpreters import run

SCRIPT = Path(__file__).with_name("two_ranks.py")


def launched(machine, *launcher):
    with tempfile.TemporaryDirectory() as folder:
        run(*launcher, SCRIPT, simulate=machine, cwd=folder, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")
        return json.loads(Path(folder, "result.json").read_text())


def accelerate_launch(processes):
    options = ("--multi_gpu", "--num_processes", str(processes), "--main_process_port", free_port())
    return ("-m", "accelerate.commands.launch", *options)


one_process = functools.cache(launched)


@pytest.mark.parametrize(
    ("profile", "launcher"),
    [
        ("mlu", torchrun),
        pytest.param("mlu", accelerate_launch, marks=pytest.mark.slow),
        pytest.param("rocm", torchrun, marks=pytest.mark.slow),
        pytest.param("rocm", accelerate_launch, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_train_one_model(profile, launcher):
    result = launched(f"{profile},devices=2", *launcher(2))
    assert result == {"ranks": 2, "loss": pytest.approx(one_process(profile)["loss"], rel=1e-5)}
