"""Imports upstream's `ModelTesterMixin`, unedited, from its sdist or a checkout."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ... import upstream

# The sdist leaves these out. The mixin only inherits from one, and compares classes with the other.
_MISSING_FROM_SDIST = {
    "exporters.test_export": "ExportTesterMixin",
    "generation.test_utils": "GenerationTesterMixin",
}


def load() -> Any:
    tests = Path(
        os.environ.get("ANYDEVICE_CONFORMANCE_TRANSFORMERS") or upstream.fetch("transformers"), "tests"
    )
    # transformers.testing_utils reads it once, as it is imported.
    os.environ["TRANSFORMERS_TEST_DEVICE"] = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"]
    package = sys.modules["transformers_tests"] = ModuleType("transformers_tests")
    package.__path__ = [str(tests)]
    for name, mixin in _MISSING_FROM_SDIST.items():
        empty = sys.modules[f"transformers_tests.{name}"] = ModuleType(name)
        setattr(empty, mixin, type(mixin, (), {}))
    return importlib.import_module("transformers_tests.test_modeling_common").ModelTesterMixin
