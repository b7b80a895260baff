"""What differs on Windows, as far as Linux can show it."""

import dataclasses
import io
import os
import sys

import psutil
import pytest

from hf_anydevice import cli
from hf_anydevice.diagnose import _watching
from hf_anydevice.diagnose.doctor import powershell


@pytest.fixture
def windows(computer):
    computer.machine = dataclasses.replace(computer.machine, system="Windows", processor="AMD64")
    return computer


def test_the_doctor_names_amds_build_unless_torch_is_for_a_gpu(windows):
    windows.install_torch("2.13.0+cpu")
    assert "torch[device-all]" in windows.finding("wheel").commands[-1]
    windows.install_torch("2.13.0+cu130", cuda="13.0")
    assert windows.complaints() == []


def test_the_doctors_commands_are_for_powershell(windows):
    windows.install_torch("2.13.0+rocm7.2", hip="7.2.0")
    windows.set("HIP_VISIBLE_DEVICES", "9")
    found = windows.finding("amd-hidden", backend="rocm")
    assert found.commands == ("Remove-Item Env:HIP_VISIBLE_DEVICES -ErrorAction Ignore",)
    assert powershell.translate("export HIP_VISIBLE_DEVICES=1,2") == '$env:HIP_VISIBLE_DEVICES = "1,2"'


@pytest.mark.parametrize("has_launcher", [False, True])
def test_the_scripts_process_is_known_though_it_cannot_replace_the_commands(has_launcher, monkeypatch):
    parent, grandparent = os.getppid(), psutil.Process(os.getppid()).ppid()
    command, other = (grandparent, parent) if has_launcher else (parent, grandparent)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(sys, "base_prefix", "elsewhere" if has_launcher else sys.prefix)
        names = _watching.process_name(command), _watching.process_name(other)
    assert names == ("", f"pid{os.getpid()}")


def test_a_small_code_page_stops_no_command(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        cli.main(["--version"])
    print("above 2²⁴", flush=True)
    assert written.getvalue().endswith(b"above 2\xb2\\u2074\n")
