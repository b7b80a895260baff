"""Installs the package that docs/opencl-vulkan.md shows."""

import re
from pathlib import Path

import pytest

from interpreters import run, run_code

PAGE = Path(__file__).parents[2] / "docs" / "opencl-vulkan.md"
RUNTIME = """
import types, torch
torch.utils.rename_privateuse1_backend("acme")
module = types.SimpleNamespace(is_available=lambda: True, device_count=lambda: 1)
torch._register_device_module("acme", module)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    (source / "acme_anydevice.py").write_text(blocks["python"])
    (source / "pyproject.toml").write_text(blocks["toml"])
    run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, source)
    (site / "torch_acme.py").write_text(RUNTIME)
    return site


@pytest.mark.parametrize("first", ["torch", "acme_anydevice"])
def test_the_vendors_backend_is_chosen_by_name(site, first):
    finished = run_code(
        f"""
        import {first}, hf_anydevice
        from hf_anydevice import backends

        backend = backends.current()
        print(type(backend).__name__, hf_anydevice.device())
        print(backend.is_out_of_memory(RuntimeError("ACME_ERR_NO_MEM")))
        print({{fix.name: fix.state for fix in hf_anydevice.status()}}["plugin-autocast-query"])
        """,
        PYTHONPATH=str(site),
        HF_ANYDEVICE_DEVICE="acme",
    )
    assert (finished.stdout, finished.stderr) == ("Acme acme:0\nTrue\napplied\n", "")


def test_a_backend_that_fails_to_load_is_reported_once_and_stops_nothing(site, tmp_path):
    (info := tmp_path / "broken-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[hf_anydevice.backends]\nraises = raises:B\nwrong = builtins:dict\n"
    )
    (tmp_path / "raises.py").write_text("import torch\nraise OSError('libacme.so is missing')")
    finished = run_code(
        """
        import sys, torch, hf_anydevice

        print(hf_anydevice.device(), "torch_acme" in sys.modules)
        import torch_acme

        print(hf_anydevice.device())
        """,
        cwd=tmp_path,
        PYTHONPATH=str(site),
    )
    assert finished.stdout == "cpu False\nacme:0\n"
    raises, wrong = finished.stderr.splitlines()
    assert "raises of the package broken" in raises
    assert "libacme.so is missing" in raises
    assert "not a subclass" in wrong
