"""Every fix: the built-in ones, and those that other packages add through an entry point."""

from __future__ import annotations

import contextlib
import functools
import importlib
from importlib.metadata import EntryPoint, entry_points

from . import _variables, fixes
from ._messages import warn_once
from .patching import Fix

_GROUP = "hf_anydevice.fixes"


@functools.cache
def catalogue() -> list[Fix]:
    known = {fix.name: fix for fix in fixes.catalogue()}
    for entry in sorted(set(entry_points(group=_GROUP)), key=lambda entry: entry.name):
        try:
            known |= _added_by(entry, known)
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.value
            warn_once(
                f"the fixes {entry.name} of the package {package} failed to load and are left out "
                f"({type(error).__name__}: {error}). Upgrade or uninstall that package."
            )
    return list(known.values())


def check_skipped() -> None:
    """Raises a UsageError if HF_ANYDEVICE_SKIP holds a name that is neither a fix's nor an erratum's."""
    fix_names = [fix.name for fix in catalogue()]
    if _variables.skipped_fixes().difference(fix_names):
        # The table needs torch, whose import comes back here. So that must be over before the table's begins.
        importlib.import_module("torch")
        from .errata.table import ERRATA

        _variables.check_skipped_fixes(fix_names, [erratum.name for erratum in ERRATA])


def import_all_targets() -> None:
    """Import each module that a fix waits for, so that `status()` can tell of every fix."""
    for module in dict.fromkeys(module for fix in catalogue() for module in fix.waits_for):
        with contextlib.suppress(ImportError):  # the library or this module of it is not installed
            importlib.import_module(module.removesuffix(".*"))


def _added_by(entry: EntryPoint, known: dict[str, Fix]) -> dict[str, Fix]:
    named = entry.load()
    if isinstance(named, Fix):
        named = [named]
    values = named if isinstance(named, list | tuple) else vars(named).values()
    added = {value.name: value for value in values if isinstance(value, Fix)}
    if not added:
        raise TypeError("it holds no fix made by hf_anydevice.patching.fix")
    for name, fix in added.items():
        if known.get(name, fix) is not fix:
            raise ValueError(f"another fix has the name {name}")
    return added
