"""Random state in checkpoints moves between runs with and without the package."""

from pathlib import Path

import pytest
import torch

from interpreters import run_code

SAMPLE = Path(__file__).with_name("samples") / "rng_state_v1.pth"
TRAIN = """
    import pathlib, torch
    from anydevice_conformance.suites.fixes import _tiny
    model = _tiny.gpt2()
    settings = dict(max_steps=4, save_strategy="steps", save_steps=1)
    trainer = _tiny.trainer(model, torch.device("mps"), pathlib.Path({out!r}), **settings)
    print(trainer.train({resume!r}).global_step)
"""


def train(folder, out, resume=None, **variables):
    code = TRAIN.format(out=out, resume=resume)
    finished = run_code(code, simulate="mps", cwd=folder, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1", **variables)
    assert finished.stdout.split()[-1] == "4"
    return [
        line for line in finished.stderr.splitlines() if "hf-anydevice" in line and "simulated" not in line
    ]


def test_checkpoints_move_both_ways_and_a_missing_state_is_told_once(tmp_path):
    assert train(tmp_path, "patched") == []
    assert train(tmp_path, "stock", "patched/checkpoint-2", HF_ANYDEVICE="0") == []
    [warning] = train(tmp_path, "again", "stock/checkpoint-3")
    assert "lacks the state of the mps generator" in warning


def test_the_sample_of_format_1_opens_without_unpickling_code():
    assert torch.load(SAMPLE, weights_only=True)["hf_anydevice"]["version"] == 1


@pytest.mark.parametrize(("version", "is_restored"), [(1, True), (2, False)])
def test_format_1_is_restored_and_a_newer_one_is_named(version, is_restored):
    code = f"""
        import torch
        from hf_anydevice import backends
        from hf_anydevice.fixes import _generators
        saved = torch.load({str(SAMPLE)!r}, weights_only=True)
        saved["hf_anydevice"]["version"] = {version}
        _generators.restore(saved, "rng_state.pth", backends.current())
        print(torch.equal(torch.mps.get_rng_state(), saved["hf_anydevice"]["states"][0]))
    """
    finished = run_code(code, simulate="mps")
    assert finished.stdout == f"{is_restored}\n"
    assert ("newer hf-anydevice" in finished.stderr) != is_restored
