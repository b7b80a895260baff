"""One AMD card, with a torch that was built without torch.distributed."""

import json
from pathlib import Path

import pytest

from interpreters import run

pytestmark = pytest.mark.slow
CARD = "rocm,distributed=0"


def test_trl_peft_and_our_own_package_work(tmp_path):
    script = Path(__file__).with_name("one_card_script.py")
    run(script, simulate=CARD, cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub"))
    assert (tmp_path / "by_command" / "model.safetensors").exists()


def test_doctor_finds_no_problem():
    report = json.loads(run("-m", "hf_anydevice.cli", "doctor", "--json", simulate=CARD).stdout)
    assert "cuda" in report["facts"]["device"]


@pytest.mark.parametrize("profile", [CARD, "mps,distributed=0"])
def test_run_profiles_and_verifies(profile, tmp_path):
    (tmp_path / "script.py").write_text("import torch\nprint(torch.ones(2).cuda().sum().item())")
    options = ("run", "--json", "profile.json", "--verify", "script.py")
    finished = run("-m", "hf_anydevice.cli", *options, simulate=profile, cwd=tmp_path)
    assert finished.stdout == "2.0\n"
    assert "not redirected" not in finished.stderr
    assert (tmp_path / "profile.json").exists()
