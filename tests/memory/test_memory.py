"""Starts the tests that need a device in an interpreter that has a simulated one."""

import json
from pathlib import Path

import pytest

from interpreters import run, run_code


@pytest.mark.parametrize(
    "profile", ["mps", *(pytest.param(p, marks=pytest.mark.slow) for p in ("rocm", "mlu"))]
)
def test_packed_weights_and_deferred_logits(profile):
    run(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "on_device.py",
        "on_device_loss.py",
        simulate=profile,
        cwd=Path(__file__).parent,
    )


def test_a_loop_of_the_users_own_gets_the_note_too():
    code = """
        import torch
        from anydevice_conformance.suites.fixes import _tiny

        model = _tiny.llama(vocab_size=100_000).to("mlu")
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = _tiny.tokens(8, 64).to("mlu")
        model(tokens, labels=tokens).loss.backward()
    """
    said = run_code(code, simulate="mlu,memory=256MiB", status=1).stderr
    assert "OutOfMemoryError" in said and "logits 195.3 MiB" in said
    assert said.index("use_liger_kernel=True") < said.index("with LoRA")


@pytest.mark.slow
def test_no_architecture_gets_another_loss():
    swept = run(Path(__file__).with_name("loss_sweep.py"), simulate="mps", HF_HUB_OFFLINE="1")
    verdicts = json.loads(swept.stdout.splitlines()[-1])
    assert not {"causal wrong", "masked wrong"} & verdicts.keys(), swept.stderr
    assert len(verdicts["causal chunked"]) > 150
