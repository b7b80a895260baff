"""What every fix promises, whatever the order of import, activate and deactivate."""

import functools
import itertools
import json
from pathlib import Path

import pytest

from hf_anydevice._catalogue import catalogue
from interpreters import run, run_code

SCRIPT = Path(__file__).with_name("contract_script.py")
MODULES = [name for fix in catalogue() for name in fix.waits_for if not name.endswith("*")]
MODULES.append("transformers.models.gemma2.modeling_gemma2")
SWITCHES = ("activate", "deactivate")
# Holds every sequence of three switches, so each repeat and each change is met in each state.
EVERY_TRIPLE = [SWITCHES[int(bit)] for bit in "0001011100"]
BEFORE_IMPORT = [
    [*first, "torch", *second]
    for first, second in itertools.product([[], ["deactivate"], ["deactivate", "activate"]], repeat=2)
]
QUICK = [["torch", "deactivate", "activate"]]


def steps_give(profile, *steps):
    # With the fixes off, diffusers cannot be imported beside pytorch_ocl, which has no `is_available`.
    modules = [name for name in MODULES if profile != "ocl" or not name.startswith("diffusers")]
    finished = run(SCRIPT, *steps, simulate=profile, MODULES=" ".join(modules))
    assert [
        line for line in finished.stderr.splitlines() if "hf-anydevice" in line and "simulated" not in line
    ] == []
    return json.loads(finished.stdout.splitlines()[-1])


@functools.cache
def as_installed(profile):
    """No call at all: what a user gets."""
    active, telltales, undone = steps_give(profile, "import", "look", "telltales", "deactivate", "look")
    assert telltales == []
    assert {"failed", "skipped"}.isdisjoint(active["states"].values())
    assert active["patched"]
    assert (undone["patched"], undone["kernels"]) == ({}, 0)
    return active


def assert_same(found, expected):
    assert found["states"] == expected["states"]
    assert found["kernels"] == expected["kernels"]
    assert found["patched"] == expected["patched"]


@pytest.mark.parametrize(
    "profile", ["mps", *(pytest.param(p, marks=pytest.mark.slow) for p in ("mlu", "rocm", "ocl"))]
)
def test_late_activation_patches_the_same_and_undo_restores_the_very_objects(profile):
    checked = [
        step for switch in EVERY_TRIPLE for step in (switch, "look" if switch == "activate" else "compare")
    ]
    seen = steps_give(profile, "deactivate", "import", "activate", "deactivate", "remember", *checked)
    for switch, found in zip(EVERY_TRIPLE, seen, strict=True):
        if switch == "activate":
            assert_same(found, as_installed(profile))
        else:
            assert found == []


@pytest.mark.parametrize(
    "steps",
    [pytest.param(steps, marks=[pytest.mark.slow] * (steps not in QUICK)) for steps in BEFORE_IMPORT[1:]],
    ids="-".join,
)
def test_switching_before_the_libraries_are_imported(steps):
    after_import, after_activate = steps_give("mps", *steps, "import", "look", "activate", "look")
    is_on = [step for step in ["activate", *steps] if step in SWITCHES][-1] == "activate"
    assert bool(after_import["patched"]) == is_on
    assert_same(after_activate, as_installed("mps"))


def test_nothing_is_replaced_without_a_device():
    [found] = steps_give(None, "import", "activate", "look")
    assert (found["patched"], found["kernels"]) == ({}, 0)
    assert set(found["states"].values()) == {"not needed"}


def test_a_spawned_worker_gets_the_fixes(tmp_path):
    script = tmp_path / "parent.py"
    script.write_text("""
import multiprocessing

def gradient_matches_dropout():
    import torch
    from torch.utils.checkpoint import checkpoint
    ones = torch.ones(256, device="mps", requires_grad=True)
    output = checkpoint(lambda x: torch.nn.functional.dropout(x, 0.5), ones, use_reentrant=True)
    output.sum().backward()
    return torch.equal(ones.grad, output)

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(gradient_matches_dropout))
""")
    assert run(script, simulate="mps").stdout == "True\n"
    assert run(script, simulate="mps", HF_ANYDEVICE_SKIP="checkpoint-rng").stdout == "False\n"


def test_two_threads_that_import_at_once_do_not_wait_for_each_other(tmp_path):
    """One holds a watched module's lock as it is reported. The other is in a fix that imports that module."""
    (tmp_path / "slow_torch_part.py").write_text("import __main__\n__main__.pause()\n")
    (tmp_path / "quick_torch_part.py").write_text("")
    code = """
        import faulthandler, threading, hf_anydevice.fixes
        from hf_anydevice.patching import Fix
        faulthandler.dump_traceback_later(120, exit=True)
        in_module, in_fix = threading.Event(), threading.Event()

        def pause():
            in_module.set()
            in_fix.wait()

        def repair(module, backend, patch):
            in_fix.set()
            import slow_torch_part

        hf_anydevice.fixes.catalogue = lambda: [Fix("imports", ("quick_torch_part",), repair)]
        import torch
        other = threading.Thread(target=__import__, args=["slow_torch_part"])
        other.start()
        in_module.wait()
        import quick_torch_part
        other.join()
        print(hf_anydevice.status()[0].state)
    """
    assert run_code(code, simulate="mps", cwd=tmp_path).stdout == "applied\n"


@pytest.mark.parametrize("profile", ["mps", "mlu"])
def test_models_compile_copy_and_pickle_without_a_trace(profile, tmp_path):
    code = """
        import copy, os, pickle, torch, hf_anydevice
        before = dict(os.environ)
        from anydevice_conformance.suites.fixes import _tiny
        device = hf_anydevice.device()
        model = _tiny.llama().to(device)
        tokens = _tiny.tokens().to(device)
        expected = model(tokens).logits
        compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(compiled(tokens).logits, expected)
        assert not [name for name in os.environ.keys() - before.keys() if name.startswith(("PYTORCH", "HF"))]
        arguments = _tiny.arguments(device, "out", tf32=True)
        for stored in (model.cpu(), arguments):
            assert b"anydevice" not in pickle.dumps(stored)
    """
    run_code(code, simulate=profile, cwd=tmp_path)
