"""Lets fixes edit each file of remote code in memory, just before it runs. The file on disk is unchanged."""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from ..._messages import warn_once
from ...patching import Original, Patcher

PACKAGES = ("transformers_modules.", "diffusers_modules.")
# It gets a module that is still empty, and the syntax tree that is about to run in it.
Edit = Callable[[ModuleType, ast.Module], None]

_edits: dict[str, Edit] = {}


def edit_files(module: ModuleType, name: str, edit: Edit, patch: Patcher) -> None:
    """`module` is a library's loader of remote code, or the package that holds such code."""

    def start() -> None:
        if name not in _edits:  # a fix comes here once for each module that it waits for
            patch.set_item(_edits, name, edit)
            # Python's own finder calls it too, for the files that the first one imports.
            patch.around(importlib.util, "spec_from_file_location")(_with_our_loader)

    if f"{module.__name__}." in PACKAGES:
        start()
        return

    @patch.around(module, "get_class_in_module")
    def load(original: Original, *arguments: Any, **options: Any) -> Any:
        start()
        return original(*arguments, **options)


def _with_our_loader(original: Original, *arguments: Any, **options: Any) -> ModuleSpec | None:
    spec = original(*arguments, **options)
    if spec is not None and spec.name.startswith(PACKAGES) and type(spec.loader) is SourceFileLoader:
        spec.loader = _Loader(spec.name, spec.loader.path)
    return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        """Edited code is never cached, since Python would find it there when this package is off."""
        tree = ast.parse(self.get_data(self.path), self.path)
        code = None
        try:
            for edit in list(_edits.values()):
                edit(module, tree)
            code = compile(ast.fix_missing_locations(tree), self.path, "exec", dont_inherit=True)
        except Exception as error:
            warn_once(f"{self.name} could not be adapted, so it runs as it was written ({error!r}).")
        exec(code or self.get_code(self.name), vars(module))  # type: ignore[arg-type]
