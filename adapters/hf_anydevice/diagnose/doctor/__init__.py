"""Finds what is wrong with this machine's set-up. This process never imports torch, and sets nothing."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
from dataclasses import dataclass

from ... import __version__
from .._simulation import is_simulated
from ..privacy import public_text
from . import powershell
from .checks import Evidence, amd, apple, cambricon, kernels, outcome, portable, settings
from .checks.amd_cards import cards_of
from .finding import Finding
from .machine import Machine
from .packages import torch_build, version_of
from .trial import Trial, run_trial

__all__ = ["Machine", "Report", "examine"]

# `outcome` comes late, because a failure on the device is often only a symptom of an earlier finding.
_CHECKS = (settings, apple, amd, cambricon, portable, outcome, kernels)
_PACKAGES = ("transformers", "accelerate", "torch_mlu", "torchvulkan", "pytorch_ocl")
# Only these variables are shown, because they bear on the device.
_SHOWN_VARIABLES = re.compile(
    r"HF_ANYDEVICE(_DEVICE|_KERNELS|_ON_CPU|_PACKED|_REDIRECT|_SIMULATE|_SKIP)?"
    r"|(CN|CUDA|HIP|MLU|ROCR)_VISIBLE_DEVICES"
    r"|HSA_(OVERRIDE_GFX_VERSION(_\d+)?|ENABLE_DXG_DETECTION)|TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL"
    r"|PYTORCH_(ENABLE_MPS_FALLBACK|MPS_(HIGH|LOW)_WATERMARK_RATIO|(CUDA_|HIP_|MLU_)?ALLOC_CONF)"
    r"|ENABLE_FALLBACK_TO_CPU|GPU_DEVICE_ORDINAL|NEUWARE_HOME|VK_DRIVER_FILES|VK_ICD_FILENAMES|OCL_ICD_VENDORS"
)


@dataclass(frozen=True)
class Report:
    facts: dict[str, str]
    findings: list[Finding]

    @property
    def problem_count(self) -> int:
        return sum(finding.level == "problem" for finding in self.findings)


def examine(machine: Machine, seconds_per_step: float) -> Report:
    torch = torch_build(machine)
    return report_on(Evidence(machine, torch, run_trial(machine, seconds_per_step) if torch else Trial()))


def report_on(evidence: Evidence) -> Report:
    findings = dict.fromkeys(finding for module in _CHECKS for finding in module.check(evidence))
    return Report(
        {name: public_text(value) for name, value in _facts(evidence).items()},
        [_as_shown(finding, evidence.machine) for finding in findings],
    )


def _as_shown(finding: Finding, machine: Machine) -> Finding:
    commands = (
        map(powershell.translate, finding.commands) if machine.system == "Windows" else finding.commands
    )
    return dataclasses.replace(finding, message=public_text(finding.message), commands=tuple(commands))


def _facts(evidence: Evidence) -> dict[str, str]:
    machine, torch, trial = evidence.machine, evidence.torch, evidence.trial
    device = trial.device if trial.device_name == trial.device else f"{trial.device} ({trial.device_name})"
    facts = {
        "hf-anydevice": __version__,
        "system": machine.describe(),
        "python": platform.python_version(),
        "installer": machine.installer.name,
        "torch": torch and torch.version,
        "ROCm": torch and torch.hip,
        "CUDA": torch and torch.cuda,
        **{package: version_of(machine, package) for package in _PACKAGES},
        "AMD cards": ", ".join([card.target or "unknown" for card in cards_of(machine)] or trial.targets),
        "device": f"simulated {device}" if device and is_simulated() else device,
    }
    variables = {name: os.environ[name] for name in sorted(os.environ) if _SHOWN_VARIABLES.fullmatch(name)}
    return {name: value for name, value in facts.items() if value} | variables
