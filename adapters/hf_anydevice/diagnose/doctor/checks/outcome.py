"""Reports the outcome of the trial: whether torch loads, the device computes and the fixes apply."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from ...._installer import Conda
from ...._releases import UNDER_TEST
from ..._simulation import is_simulated
from ..finding import Finding, ok, problem, warning
from ..machine import Machine
from ..packages import TorchSource, install_torch, version_of
from ..trial import COMPUTE, DEVICE, FIXES, IMPORT, KERNELS, Trial
from . import Evidence, amd, apple, cambricon

# This allows for TF32's rounding, but is far below the error of a wrong kernel.
_LARGEST_ERROR = 0.01
# How the start-up hook refuses a wrong HF_ANYDEVICE_SIMULATE or HF_ANYDEVICE_ON_CPU.
_REFUSED = "status 2: hf-anydevice: "
# By the file that each leaves there: the tools that give a command an environment of its own.
_ISOLATING_TOOLS = {"uv-receipt.toml": "uv tool", "pipx_metadata.json": "pipx"}


def check(evidence: Evidence) -> Iterator[Finding]:
    machine, trial = evidence.machine, evidence.trial
    for mark, tool in _ISOLATING_TOOLS.items():
        if evidence.torch is None and machine.has(f"{machine.prefix}/{mark}"):
            yield problem(
                "isolated",
                f"{tool} put hf-anydevice in an environment of its own, where it reaches no script of yours. "
                "Remove it, and install it in the environment that has your torch.",
                f"{tool} uninstall hf-anydevice",
            )
            return
    if not trial.hook_ran:
        yield _no_hook(evidence)
    if evidence.torch is None:
        yield problem("torch", "torch is not installed.", *install_torch(machine, _torch_for(machine)))
    elif IMPORT in trial.failures:
        yield _import_failure(evidence, trial.failures[IMPORT])
    else:
        yield _device(trial)
        yield from _fixes(machine, trial)
        yield from _errata(trial)
    yield from (_untested(package, version) for package, version in trial.untested.items())
    if missing := [name for name in ("transformers", "accelerate") if not version_of(machine, name)]:
        installer = machine.installer
        if isinstance(installer, Conda) and not trial.reached_device:
            # Its torch may be about to be replaced, and conda's builds of the libraries would bring it back.
            installer = dataclasses.replace(installer, torch_packages=())
        yield warning("libraries", f"Not installed: {', '.join(missing)}.", *installer.install(*missing))


def _untested(package: str, version: str) -> Finding:
    oldest, newest = ("{}.{}".format(*release) for release in UNDER_TEST[package])
    return warning(
        "releases",
        f"{package} {version} is outside the releases under test, {oldest} to {newest}. The fixes still "
        "apply. This shows whether they hold:",
        "hf-anydevice conformance run --suite fixes",
    )


def _no_hook(evidence: Evidence) -> Finding:
    message = (
        "The start-up hook did not run, so a script gets no fix unless it calls `hf_anydevice.activate()`. "
        "Python reads hf_anydevice.pth only in site-packages, not on PYTHONPATH or in a `--target` "
        "folder. Install the package into this environment, from its clone."
    )
    commands = evidence.machine.installer.reinstall_this_package()
    if evidence.machine.system == "Darwin":
        message += " Python also skips a .pth file that macOS has marked as hidden."
        folder = "$(python -c 'import site; print(site.getsitepackages()[0])')"
        commands.append(f'chflags nohidden "{folder}"/*.pth')
    return problem("hook", message, *commands)


def _torch_for(machine: Machine) -> TorchSource:
    for kind in (apple, cambricon, amd):
        if source := kind.torch_for(machine):
            return source
    return TorchSource()


def _import_failure(evidence: Evidence, failure: str) -> Finding:
    reason = failure.partition(_REFUSED)[2]
    if reason.startswith("HF_ANYDEVICE_ON_CPU"):
        return problem("variable", reason, "unset HF_ANYDEVICE_ON_CPU")
    if is_simulated() and reason:
        return problem("variable", f"HF_ANYDEVICE_SIMULATE: {reason}", "unset HF_ANYDEVICE_SIMULATE")
    if evidence.trial.timed_out:
        return _too_slow("torch", "torch", failure)
    return problem(
        "torch",
        f"`import torch` fails: {_sentence(failure)} If nothing else here explains it, install it afresh.",
        *evidence.machine.installer.replace_torch(*_torch_for(evidence.machine)),
    )


def _too_slow(check: str, library: str, failure: str) -> Finding:
    message = f"Importing {library} gave {failure}. On a slow disk, allow more time."
    return problem(check, message, "hf-anydevice doctor --timeout 600")


def _device(trial: Trial) -> Finding:
    for step in (DEVICE, COMPUTE):
        if step in trial.failures:
            name = trial.device or trial.backend or "the device"
            return problem("device", f"Trying {name} failed while {step}: {_sentence(trial.failures[step])}")
    # Written so that NaN is wrong too.
    if wrong := [dtype for dtype, error in trial.errors.items() if not error <= _LARGEST_ERROR]:
        return problem(
            "device",
            f"{trial.device} gets a matrix product wrong in {' and '.join(wrong)}. Do not trust its results.",
        )
    if trial.device == "cpu":
        return ok("device", "torch works, and finds no device but the CPU.")
    return ok(
        "device", f"{trial.device} multiplies matrices as the CPU does, in {' and '.join(trial.errors)}."
    )


def _errata(trial: Trial) -> Iterator[Finding]:
    if KERNELS in trial.failures:
        yield warning(
            "errata",
            f"Probing {trial.device} for known faults did not finish: {_sentence(trial.failures[KERNELS])} "
            "A probe that ended the process does not run again, and its fault is worked round.",
            "hf-anydevice doctor",
        )
    elif trial.errata_count:
        count = f"{len(trial.errata)} of the {trial.errata_count}"
        yield ok("errata", f"{trial.device} has {count} faults that are known of such devices.")
    by_state = collections.defaultdict(list)
    for name, state in trial.errata.items():
        if name not in trial.errata_off:
            by_state[state].append(name)
    for state, names in sorted(by_state.items(), reverse=True):
        yield ok("errata", f"{state[0].upper()}{state[1:]}: {', '.join(names)}.")
    if trial.errata_off:
        yield warning(
            "errata",
            f"Switched off, so such calls stay wrong: {', '.join(trial.errata_off)}.",
            "unset HF_ANYDEVICE HF_ANYDEVICE_SKIP",
        )


def _fixes(machine: Machine, trial: Trial) -> Iterator[Finding]:
    if trial.timed_out and trial.last_step == FIXES:
        yield _too_slow("libraries", "transformers", trial.failures[FIXES])
    elif FIXES in trial.failures:
        yield problem(
            "libraries",
            f"transformers or accelerate cannot be imported: {_sentence(trial.failures[FIXES])}",
            *machine.installer.check(),
        )
    failed = [fix for fix in trial.fixes if fix["state"] == "failed"]
    for fix in failed:
        yield problem(
            "fixes",
            f"The fix {fix['name']} could not be applied: {_sentence(fix['reason'])} "
            "Install hf-anydevice again from an up-to-date clone. If it still fails, please report this.",
            *machine.installer.reinstall_this_package(),
        )
    if trial.fixes and not failed:
        states = collections.Counter(fix["state"] for fix in trial.fixes)
        yield ok(
            "fixes", f"Fixes: {', '.join(f'{count} {state}' for state, count in sorted(states.items()))}."
        )


def _sentence(text: str) -> str:
    return f"{text.rstrip('. ')}."
