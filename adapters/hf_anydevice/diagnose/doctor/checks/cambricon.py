"""Checks a Cambricon MLU: the plug-in, the torch that it needs, the Neuware toolkit, and the driver."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator

from ..._simulation import is_simulated
from ..device_files import check_access
from ..finding import Finding, problem
from ..machine import Machine, library_path
from ..packages import TorchBuild, TorchSource, check_plugin_fits, cpu_torch_for, version_of
from . import Evidence

_CAMBRICON = "0xcabc"
_CONTROL = "/dev/cambricon_ctl"
_USUAL_HOME = "/usr/local/neuware"
# The first that is set decides.
_VISIBILITY = ("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def torch_for(machine: Machine) -> TorchSource | None:
    plugin = version_of(machine, "torch_mlu")
    return cpu_torch_for(plugin or "") if plugin or _has_mlu(machine) else None


def check(evidence: Evidence) -> Iterator[Finding]:
    machine = evidence.machine
    plugin = version_of(machine, "torch_mlu")
    if evidence.trial.reached_device or not (plugin or _has_mlu(machine)):
        return
    if not is_simulated():
        yield from _plugin(machine, plugin, evidence.torch)
        yield from _toolkit(machine)
        yield from _driver(machine)
    yield from _visibility(len(_card_files(machine)) or 1)


def _has_mlu(machine: Machine) -> bool:
    return bool(machine.find("/dev/cambricon_*")) or machine.has_card_from(_CAMBRICON)


def _card_files(machine: Machine) -> list[str]:
    return machine.find("/dev/cambricon_dev[0-9]*")


def _plugin(machine: Machine, plugin: str | None, torch: TorchBuild | None) -> Iterator[Finding]:
    if plugin is None:
        yield problem(
            "mlu-plugin",
            "This machine has an MLU, and torch_mlu is not installed. Get its wheel from Cambricon, or build "
            "it from https://github.com/Cambricon/torch_mlu.",
            *machine.installer.install("./torch_mlu-*.whl"),
        )
    elif torch is not None and torch.kind != "CPU":
        yield problem(
            "wheel",
            f"torch_mlu needs the CPU build of torch, and {torch.version} is the {torch.kind} build.",
            *machine.installer.replace_torch(*cpu_torch_for(plugin)),
        )
    else:
        yield from check_plugin_fits(machine, "torch_mlu", plugin)


def _toolkit(machine: Machine) -> Iterator[Finding]:
    home = os.environ.get("NEUWARE_HOME", "")
    set_home = f"export NEUWARE_HOME={_USUAL_HOME}"
    extend_path = 'export LD_LIBRARY_PATH="$NEUWARE_HOME/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
    if not (home and machine.has(f"{home}/lib64/libcnrt.so")):
        fault = (
            f"NEUWARE_HOME is {home!r}, which holds no lib64/libcnrt.so."
            if home
            else "NEUWARE_HOME is not set."
        )
        if not machine.has(f"{_USUAL_HOME}/lib64/libcnrt.so"):
            fault += (
                f" Nor is the toolkit in {_USUAL_HOME}: first install Cambricon's CNToolkit, CNNL and CNCL."
            )
        yield problem("mlu-toolkit", fault, set_home, extend_path)
    elif posixpath.normpath(f"{home}/lib64") not in map(posixpath.normpath, library_path()):
        yield problem("mlu-toolkit", "The toolkit's libraries are not on LD_LIBRARY_PATH.", extend_path)


def _driver(machine: Machine) -> Iterator[Finding]:
    if machine.has(_CONTROL) and _card_files(machine):
        yield from check_access(machine, "mlu-permission", [_CONTROL, *_card_files(machine)])
    elif machine.is_container:
        yield problem(
            "mlu-driver",
            f"This container was not given both {_CONTROL} and a card's device file.",
            f"docker run --device {_CONTROL} --device /dev/cambricon_dev0 ...",
        )
    else:
        yield problem(
            "mlu-driver",
            "Cambricon's driver is not loaded, or found no card. Install it; this then lists the cards.",
            "cnmon",
        )


def _visibility(card_count: int) -> Iterator[Finding]:
    for name in [name for name in _VISIBILITY if name in os.environ][:1]:
        first = os.environ[name].partition(",")[0].strip()
        is_identifier = first.upper().startswith("MLU-")
        if not is_identifier and first not in map(str, range(card_count)):
            yield problem(
                "mlu-hidden", f"{name}={os.environ[name]!r} leaves no card visible.", f"unset {name}"
            )
