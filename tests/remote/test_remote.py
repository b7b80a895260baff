"""Remote code on simulated devices, and fixes that other packages add."""

import re
from pathlib import Path

import pytest

from interpreters import run, run_code

HERE = Path(__file__).parent


@pytest.mark.parametrize("profile", ["mps", pytest.param("mlu", marks=pytest.mark.slow)])
def test_on_a_device(profile):
    files = (HERE / "on_device_redirect.py", HERE / "on_device_imports.py")
    run(
        *(
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "-p",
            "anydevice_conformance.suites.conftest",
            *files,
        ),
        simulate=profile,
        ANYDEVICE_CONFORMANCE_DEVICE=profile,
    )


def test_it_is_said_once_and_a_new_process_unpickles_the_model(tmp_path):
    saving = f"""
        import pathlib, torch
        from anydevice_conformance.suites.fixes import _remote

        model = _remote.model(pathlib.Path({str(tmp_path)!r}), "import triton", "return x.cuda().cuda()")
        print(model(torch.ones(1)).device)
        torch.save(model, {str(tmp_path / "model.pt")!r})
    """
    loading = f"""
        import torch
        print(torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)(torch.ones(1)).device)
    """
    modules = str(tmp_path / "modules")
    for code in (saving, loading):
        finished = run_code(code, simulate="mps", HF_MODULES_CACHE=modules, PYTHONPATH=modules)
        assert finished.stdout == "mps:0\n"
        assert finished.stderr.count("asks for CUDA") == 1


def test_an_installed_package_wins_and_a_cpu_machine_gets_nothing(tmp_path):
    code = f"""
        import pathlib, torch
        from anydevice_conformance.suites.fixes import _remote

        try:
            print(_remote.model(pathlib.Path({str(tmp_path)!r}), "import apex", "return apex.ORIGIN")(None))
        except ImportError as error:
            print("pip install apex" in str(error))
    """
    assert run_code(code).stdout == "True\n"
    (tmp_path / "apex.py").write_text("ORIGIN = 'installed'")
    assert run_code(code, simulate="mps", PYTHONPATH=str(tmp_path)).stdout == "installed\n"


def test_another_package_adds_the_fix_that_the_manual_shows(tmp_path):
    page = (HERE.parents[1] / "docs" / "adding-a-fix.md").read_text().partition("## From another package")[2]
    (tmp_path / "acme_fixes.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "acme.py").write_text("import torch\ndef pick_device(): return 'cpu'")
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hf_anydevice.fixes]\nacme = acme_fixes\nempty = json\n")
    code = """
        import acme, hf_anydevice
        print(acme.pick_device(), *(fix.state for fix in hf_anydevice.status() if fix.name == "acme-device"))
    """
    finished = run_code(code, simulate="mps", PYTHONPATH=str(tmp_path))
    assert finished.stdout == "mps applied\n"
    assert finished.stderr.count("the fixes empty of the package acme failed to load") == 1
    skipping = run_code(code, simulate="mps", PYTHONPATH=str(tmp_path), HF_ANYDEVICE_SKIP="acme-device")
    assert skipping.stdout == "cpu skipped\n"
