"""Checks OpenCL and Vulkan: the plug-in, the loader, and whether the driver really uses a GPU."""

from __future__ import annotations

import dataclasses
import json
import os
import posixpath
from collections.abc import Iterator

from .... import _variables
from ..._simulation import is_simulated
from ..finding import Finding, problem, warning
from ..machine import Machine
from ..packages import check_plugin_fits, release_of, version_of
from . import Evidence

_PLUGINS = {"vulkan": "torchvulkan", "ocl": "pytorch_ocl"}
_SOFTWARE = ("lvp", "llvmpipe", "swiftshader", "pocl")
_VULKAN_DRIVERS = "sudo apt install libvulkan1 mesa-vulkan-drivers"
_OPENCL_DRIVERS = "sudo apt install ocl-icd-libopencl1 mesa-opencl-icd"
_OR_THE_MAKERS = "On Debian and Ubuntu this installs Mesa's; your GPU's maker may have a better one."


def check(evidence: Evidence) -> Iterator[Finding]:
    if is_simulated():
        return
    for name, plugin in _PLUGINS.items():
        version = version_of(evidence.machine, plugin)
        findings = _vulkan(evidence, version) if name == "vulkan" else _opencl(evidence, version)
        if _variables.chosen_device().partition(":")[0].strip() == name:
            yield from findings
        elif version and not (evidence.trial.reached_device or _variables.chosen_device()):
            # The user has not asked for this device, so its problems are only warnings.
            yield from (dataclasses.replace(finding, level="warning") for finding in findings)
            yield warning(
                f"{name}-unused",
                f"{plugin} is installed. A script uses it only if it imports it, or if you name the device.",
                f"export HF_ANYDEVICE_DEVICE={name}",
            )


def _vulkan(evidence: Evidence, version: str | None) -> Iterator[Finding]:
    machine, torch, trial = evidence.machine, evidence.torch, evidence.trial
    if version is None:
        yield problem(
            "vulkan-plugin", "torchvulkan is not installed.", *machine.installer.install("torchvulkan")
        )
    if torch is not None and () < torch.release < (2, 10):
        yield problem(
            "plugin-torch",
            f"torchvulkan needs torch 2.10 or later, and this is {torch.version}.",
            *machine.installer.install("torch>=2.10"),
        )
    if trial.reached_device and trial.device == "vulkan":
        yield from _software("vulkan-software", [trial.device_name])
    elif machine.system == "Linux":  # macOS gets its driver with the wheel, and Windows with the GPU's own
        yield from _vulkan_drivers(machine)


def _vulkan_drivers(machine: Machine) -> Iterator[Finding]:
    variable = next((name for name in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES") if os.environ.get(name)), None)
    places = ["/etc/vulkan/icd.d", "/usr/local/share/vulkan/icd.d", "/usr/share/vulkan/icd.d"]
    manifests = _files(machine, os.environ[variable].split(":") if variable else places, ".json")
    versions = {name: found for name in manifests if (found := _vulkan_version(machine, name))}
    if not machine.has_library("libvulkan.so.1"):
        yield problem("vulkan-driver", f"Vulkan's loader is not installed. {_OR_THE_MAKERS}", _VULKAN_DRIVERS)
    elif variable and not versions:
        yield problem("vulkan-driver", f"{variable} names no driver that is there.", f"unset {variable}")
    elif not versions:
        yield problem("vulkan-driver", f"No Vulkan driver is installed. {_OR_THE_MAKERS}", _VULKAN_DRIVERS)
    elif (newest := max(versions.values())) < (1, 3):
        yield problem(
            "vulkan-driver",
            f"torchvulkan needs Vulkan 1.3, and the newest driver here has {newest[0]}.{newest[1]}. "
            "Upgrade the driver; this shows which one your GPU uses.",
            "vulkaninfo --summary",
        )
    else:
        yield from _software("vulkan-software", [posixpath.basename(name) for name in versions])


def _vulkan_version(machine: Machine, manifest: str) -> tuple[int, ...]:
    """The answer is empty if the manifest cannot be read, or if its library is gone."""
    try:
        driver = json.loads(machine.read(manifest))["ICD"]
        return release_of(driver["api_version"]) if _may_exist(machine, driver["library_path"]) else ()
    except (ValueError, KeyError, TypeError, AttributeError):
        return ()


def _opencl(evidence: Evidence, version: str | None) -> Iterator[Finding]:
    machine = evidence.machine
    if version is None:
        yield problem(
            "ocl-plugin",
            "pytorch_ocl is not installed. Get the wheel for your torch and Python from "
            "https://github.com/artyom-beilis/pytorch_dlprim/releases.",
            *machine.installer.install("./pytorch_ocl-*.whl"),
        )
    else:
        yield from check_plugin_fits(machine, "pytorch_ocl", version)
    if machine.system != "Linux":
        return
    vendors = _files(machine, [os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"], ".icd")
    named = [*map(machine.read, vendors), *os.environ.get("OCL_ICD_FILENAMES", "").split(":")]
    drivers = [posixpath.basename(library) for library in named if library and _may_exist(machine, library)]
    if evidence.trial.device == "ocl" or (drivers and machine.has_library("libOpenCL.so.1")):
        yield from _software("ocl-software", drivers)
    elif not drivers and os.environ.get("OCL_ICD_VENDORS"):
        yield problem("ocl-driver", "OCL_ICD_VENDORS names no driver that is there.", "unset OCL_ICD_VENDORS")
    else:
        absent = "OpenCL's loader is not" if drivers else "No OpenCL driver is"
        yield problem("ocl-driver", f"{absent} installed. {_OR_THE_MAKERS}", _OPENCL_DRIVERS)


def _files(machine: Machine, places: list[str], suffix: str) -> list[str]:
    """A loader's variable may name files as well as folders of them."""
    found = []
    for place in filter(machine.has, filter(None, places)):
        inside = sorted(path.name for path in machine.path(place).glob(f"*{suffix}"))
        found += [place] if place.endswith(suffix) else [f"{place}/{name}" for name in inside]
    return found


def _may_exist(machine: Machine, library: str) -> bool:
    """A name without a folder is assumed to exist, since the dynamic linker searches for it."""
    return not library.startswith("/") or machine.has(library)


def _software(check: str, drivers: list[str]) -> Iterator[Finding]:
    if drivers and all(any(word in driver.lower() for word in _SOFTWARE) for driver in drivers):
        yield warning(
            check,
            f"{drivers[0]} computes on the CPU, more slowly than torch does. Install your GPU's driver.",
        )
