"""Decides whether one term, which is a run of characters without spaces or brackets, is public."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys
from pathlib import Path

from ..._libraries import MENDED
from . import _vocabulary

_LONGEST_TERM = 150
_NUMBER = r"[-+~]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?([%jx]|[kmgt]i?b|m?s|th|-?(bit|d))?"
_BUILD = r"cpu|xpu|(cu|rocm|torch|mlu)\d+(\.\d+){0,2}|\.?git[\da-f]{7,10}"
_SAFE_FORMS = (
    r"[-+~^%@/.:_]+",
    rf":?{_NUMBER}([-/:]{_NUMBER})?|0x[\da-f]{{1,16}}|(\d+x)+[a-z]{{0,2}}\d+",
    # A version has at most three numbers, so that no IP address passes for one.
    rf"\d+(\.\d+){{1,2}}((a|b|rc|\.dev|\.post)\d+){{0,2}}(\+({_BUILD}){{1,2}}|-[\da-f]{{7,10}})?",
    # Chips, cards and device files.
    r"gfx[\da-f]{3,4}(:(sramecc|xnack)[-+])*|mi\d{2,3}[ax]?|mlu\d{3}(-[a-z]\d{1,2})?|[aw]\d{3,4}|\d{3,4}[ms]",
    r"(cuda|mps|mlu|ocl|vulkan|xpu):\d{1,2}|/dev/(dri/renderd|cambricon_dev)\d+",
    r"(hsa_override_gfx_version_|device-gfx)[\da-f]{1,4}",
)
_SAFE_FORM = re.compile("|".join(_SAFE_FORMS), re.IGNORECASE)
# Installed source does not spell out the names in a driver, in torch's C++ code, in a model or in a test.
_NAME_IN_CODE = re.compile(
    r"(aten::|aten\.|c10::|at::|torch\.|test_|Test|kIOGPU|HSA_|MPS|MTL|CN|VK_|CL_)[\w.:]+"
    r"|(hip|miopen|rocblas|cnnl|cnrt)[A-Z_]\w+|[\w.]+(Error|Exception|Warning|Test|Tester|Backward\d|\.weight|\.bias)"
)
_NAMING_VARIABLE = re.compile(r"(USER|NAME|HOST|PROJECT|ENTITY|ENV|TOKEN|KEY|PASSWORD|SECRET)$")
_DEVICES = ("cpu", "gpu", "cuda", "mps", "rocm", "mlu", "ocl", "vulkan")
_NOT_NAMES = {*MENDED, *_DEVICES, "hf-anydevice", "python", "test", "true", "false"}


def is_public(term: str, names: frozenset[str]) -> bool:
    """`names` are private even where they are also public words."""
    if len(term) > _LONGEST_TERM or not term.isascii():
        return False
    if _SAFE_FORM.fullmatch(term):
        return True
    if term.lower() in names:
        return False
    if _vocabulary.has(term):
        return True
    if library := re.fullmatch(r"(.+\.so)(\.\d{1,2}){1,3}", term):
        return is_public(library[1], names)
    # A setting such as `max_split_size_mb:128`, or a place such as `test_hooks.py:12`.
    if setting := re.fullmatch(r"(\w+_\w+|\w+\.py|\w+\.mm):(\d+|True|False)", term):
        return is_public(setting[1], names)
    words = {word.lower() for word in _vocabulary.WORD.findall(term)}
    is_name_in_code = _NAME_IN_CODE.fullmatch(term) and not re.search(r"\d{5}|\d\.\d", term)
    return bool(is_name_in_code) and words.isdisjoint(names) and words <= _vocabulary.of_the_libraries().words


def own_names() -> frozenset[str]:
    """What this user, this machine, and the folders and projects in use are called."""
    values = [value for name, value in os.environ.items() if _NAMING_VARIABLE.search(name)]
    values += [platform.node(), sys.prefix]
    for ask in (getpass.getuser, Path.home, Path.cwd):
        with contextlib.suppress(KeyError, OSError, ImportError, RuntimeError):  # a container may lack one
            values.append(str(ask()))
    names = re.split(r"[\s./\\]+", " ".join(values).lower())
    return frozenset(name for name in names if len(name) > 1) - _NOT_NAMES
