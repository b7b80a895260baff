"""Checks an AMD GPU: torch's build, the driver, permissions, visible cards, and torch's code for them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from .... import _variables
from ..._simulation import is_simulated
from ..device_files import check_access
from ..finding import Finding, ok, problem, warning
from ..machine import Machine
from ..packages import TorchSource
from ..trial import COMPUTE
from . import Evidence, amd_override
from .amd_cards import VISIBILITY, Card, cards_of, offered_to_hip, torch_with_code_for, visible

_AMD, _NVIDIA = "0x1002", "0x10de"
_KFD = "/dev/kfd"
_DXG_SWITCH = "HSA_ENABLE_DXG_DETECTION"
_NO_CODE = ("invalid device function", "kernel image")


def torch_for(machine: Machine) -> TorchSource | None:
    if not _has_amd(machine) or _prefers_nvidia(machine):
        return None
    return _torch_for_cards(cards_of(machine))


def check(evidence: Evidence) -> Iterator[Finding]:
    machine, torch, trial = evidence.machine, evidence.torch, evidence.trial
    is_rocm = trial.backend == "rocm" or (torch is not None and torch.hip is not None)
    if not is_rocm and _is_meant_for_another_device(evidence):
        return
    if machine.system == "Windows" and not is_rocm:
        if torch is None or torch.cuda is None:
            yield warning(
                "wheel",
                "On Windows the GPU's maker is not looked up. If it is AMD, torch must be AMD's build.",
                *machine.installer.replace_torch(*torch_with_code_for([])),
            )
    elif is_simulated() or machine.system != "Linux":
        yield from _without_topology(evidence)
    elif machine.is_wsl and not machine.has(_KFD):
        yield from _wsl(evidence, is_rocm)
    elif is_rocm or _has_amd(machine):
        cards = cards_of(machine)
        if torch is not None and not is_rocm:
            yield problem(
                "wheel",
                f"This machine has an AMD GPU, and torch {torch.version} is the {torch.kind} build.",
                *machine.installer.replace_torch(*_torch_for_cards(cards)),
            )
        yield from _driver(machine, cards)
        yield from _cards(evidence, cards)


def _is_meant_for_another_device(evidence: Evidence) -> bool:
    """Most Ryzen processors hold a small AMD GPU, which nobody wants if there is a better one."""
    is_named = _variables.chosen_device() not in ("", "rocm") and not evidence.trial.refusal
    if is_named or evidence.trial.reached_device or is_simulated():
        return True
    has_cuda_build = evidence.torch is not None and evidence.torch.cuda is not None
    return _prefers_nvidia(evidence.machine) or (has_cuda_build and _has_nvidia(evidence.machine))


def _has_amd(machine: Machine) -> bool:
    return bool(cards_of(machine)) or machine.has_card_from(_AMD)


def _has_nvidia(machine: Machine) -> bool:
    signs = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")
    return any(map(machine.has, signs)) or machine.has_card_from(_NVIDIA)


def _prefers_nvidia(machine: Machine) -> bool:
    return _has_nvidia(machine) and all(card.is_integrated for card in cards_of(machine))


def _torch_for_cards(cards: Sequence[Card]) -> TorchSource:
    return torch_with_code_for(
        [card.target for card in [card for card in cards if not card.is_integrated] or cards]
    )


def _driver(machine: Machine, cards: Sequence[Card]) -> Iterator[Finding]:
    absent = [card.render_file for card in cards if not machine.has(card.render_file)]
    is_unreachable = not machine.has(_KFD) or len(absent) == len(cards)
    if is_unreachable and machine.is_container:
        yield problem(
            "amd-driver",
            f"This container was not given both {_KFD} and the GPU's file in /dev/dri.",
            f"docker run --device {_KFD} --device /dev/dri ...",
        )
    elif is_unreachable and not _has_amd(machine):
        yield problem(
            "amd-driver", "This torch is built for ROCm, and no AMD GPU was found.", "lspci -d 1002:"
        )
    elif is_unreachable:
        yield problem(
            "amd-driver",
            "The amdgpu driver is not loaded, or has not taken the card. If loading fails, its log says why.",
            "sudo modprobe amdgpu",
            "sudo dmesg | grep -i -e amdgpu -e kfd",
        )
    elif absent:
        yield warning(
            "amd-hidden",
            f"{' and '.join(absent)} cannot be reached, so that card is skipped and gets no number.",
        )
    yield from check_access(machine, "amd-permission", [_KFD, *(card.render_file for card in cards)])


def _cards(evidence: Evidence, cards: Sequence[Card]) -> Iterator[Finding]:
    present = [card for card in cards if evidence.machine.has(card.render_file)]
    seen = visible(present)
    if present and not seen and not evidence.trial.reached_device:
        yield from _hidden()
    yield from _integrated(seen, offered_to_hip(present))
    yield from amd_override.check(seen, evidence.trial.built_targets)
    # An integrated GPU that should be hidden needs no code.
    wanted = [card for card in seen if not card.is_integrated] or seen
    yield from _targets(evidence, {amd_override.posed_target(card): card.target for card in wanted})


def _without_topology(evidence: Evidence) -> Iterator[Finding]:
    """Where the kernel lists no cards, they are known only by the target that the runtime reports."""
    trial = evidence.trial
    if trial.backend == "rocm" and not trial.targets:
        yield from _hidden()
    yield from amd_override.check([], trial.built_targets)
    if not os.environ.get(amd_override.VARIABLE):
        yield from _targets(evidence, {target: target for target in trial.targets})
    elif COMPUTE in trial.failures:
        yield problem(
            "gfx-override",
            f"The card fails while {amd_override.VARIABLE} passes it off as another. Try again without.",
            f"unset {amd_override.VARIABLE}",
        )


def _hidden() -> Iterator[Finding]:
    if names := [name for name in VISIBILITY if name in os.environ]:
        settings = " with ".join(f"{name}={os.environ[name]!r}" for name in names)
        yield problem("amd-hidden", f"{settings} leaves no card visible.", f"unset {' '.join(names)}")


def _integrated(seen: Sequence[Card], offered: Sequence[Card]) -> Iterator[Finding]:
    integrated = [card for card in seen if card.is_integrated]
    discrete = [card for card in seen if not card.is_integrated]
    if not (integrated and discrete):
        return
    hide = f"export HIP_VISIBLE_DEVICES={','.join(str(offered.index(card)) for card in discrete)}"
    subject = f"The integrated GPU ({integrated[0].target})"
    if seen[0].is_integrated:
        yield problem("amd-integrated", f"{subject} comes first, so it is `cuda:0`. Hide it.", hide)
    else:
        yield warning(
            "amd-integrated", f"{subject} is visible, so Trainer would give it work. Hide it.", hide
        )


def _targets(evidence: Evidence, true_by_loaded: dict[str, str]) -> Iterator[Finding]:
    trial = evidence.trial
    # The first card's own answer beats the list, which may name a family, or a pack that is not installed.
    first = trial.targets[:1]
    has_no_code = any(text in trial.failures.get(COMPUTE, "") for text in _NO_CODE)
    built = {*trial.built_targets, *(first if trial.reached_device else ())}.difference(
        first if has_no_code else ()
    )
    if trial.built_targets and (
        lacking := [target for target in true_by_loaded if target and target not in built]
    ):
        yield problem(
            "gfx-target",
            f"This torch has no code for {' or '.join(lacking)}, so the first kernel fails. Use AMD's build.",
            *evidence.machine.installer.replace_torch(*torch_with_code_for(list(true_by_loaded.values()))),
        )


def _wsl(evidence: Evidence, is_rocm: bool) -> Iterator[Finding]:
    if not is_rocm:
        yield warning(
            "wsl",
            "WSL does not show who made the GPU. If it is AMD's, torch must be a ROCm build.",
            *evidence.machine.installer.replace_torch(*torch_with_code_for([])),
        )
        return
    yield from _without_topology(evidence)
    if evidence.trial.targets:
        yield ok("wsl", f"Under WSL it is normal that {_KFD} is absent and that amdsmi fails with code 34.")
        return
    if not evidence.machine.has_library("librocdxg.so"):
        yield problem(
            "wsl",
            "Under WSL, ROCm reaches the GPU through librocdxg, which was not found. Install AMD's newest "
            "Windows driver, then librocdxg as its README says.",
            "git clone https://github.com/ROCm/librocdxg",
        )
    if os.environ.get(_DXG_SWITCH) != "1":
        yield problem(
            "wsl", "Under WSL, ROCm looks for the GPU only when told to.", f"export {_DXG_SWITCH}=1"
        )
