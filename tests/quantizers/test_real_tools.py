"""A pretrained model, quantized by each format's own tool, gives that tool's logits on the simulated mps."""

import json
import shutil
from pathlib import Path

import pytest

from interpreters import run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
HERE = Path(__file__).parent


def make(tool, folder):
    run(HERE / "makers.py", tool, folder, HF_ANYDEVICE="0")
    return folder


def on_mps(task, folder):
    finished = run(HERE / "on_simulated_mps.py", task, folder, simulate="mps", HF_ANYDEVICE_PACKED="1")
    print(figures := json.loads(finished.stdout.splitlines()[-1]))
    return figures


def assert_agree(folder, count, **limits):
    figures = on_mps("compare", folder)
    assert len(figures) == count
    for name, own in figures.items():
        assert own["is_packed"] and all(own[figure] < limit for figure, limit in limits.items()), (name, own)


def test_llama_cpp_and_tuning(tmp_path):
    assert shutil.which("llama-quantize"), "install llama.cpp from conda-forge, and put it on the PATH"
    # llama.cpp also rounds the activations to 8 bits.
    assert_agree(make("llama_cpp", tmp_path), 1, divergence=0.03)
    losses = on_mps("tune", tmp_path / "q4_k_m")
    assert losses["packed"] == pytest.approx(losses["expanded"], abs=0.01)
    assert losses["packed"][-1] < 0.9 * losses["packed"][0]
    assert losses["packed_bytes"] < 0.25 * losses["expanded_bytes"]


def test_mlx_lm_and_back(tmp_path):
    assert_agree(make("mlx_lm", tmp_path), 1, error=1e-3)
    on_mps("save_again", tmp_path / "mixed_3_6")
    expected = Path(shutil.copy(tmp_path / "mixed_3_6/expected.pt", tmp_path / "again"))
    before = expected.read_bytes()
    make("mlx_lm_again", expected.parent)
    assert expected.read_bytes() == before


def test_mlx_lms_other_architectures_and_modes(tmp_path):
    assert_agree(make("mlx_lm_small", tmp_path), 11, error=1e-3)


def test_auto_round(tmp_path):
    # Its model holds the rounded weights in bfloat16, and its files hold the scales in float16.
    assert_agree(make("auto_round", tmp_path), 2, error=0.02, divergence=0.003)


def test_compressed_tensors(tmp_path):
    assert_agree(make("compressed_tensors", tmp_path), 1, error=1e-3)
