"""Lets fixes prepare each file of remote code before it runs. The file on disk stays as it is."""

from __future__ import annotations

import ast
import functools
import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

from ..._messages import warn_once
from ...patching import Original, Patcher

PACKAGES = ("transformers_modules.", "diffusers_modules.")


class Source:
    def __init__(self, module: ModuleType, text: str) -> None:
        self.module, self.text = module, text
        self.is_rewritten = False

    @functools.cached_property
    def tree(self) -> ast.Module:
        return ast.parse(self.text, str(self.module.__file__))


_preparations: dict[object, Callable[[Source], None]] = {}


def prepare_files(
    module: ModuleType, purpose: object, prepare: Callable[[Source], None], patch: Patcher
) -> None:
    """`module` is the library's loader of remote code, or that code's package, which unpickling imports."""

    def start() -> None:
        if purpose not in _preparations:  # a fix comes here once for each module that it waits for
            patch.set_item(_preparations, purpose, prepare)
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
        source, code = Source(module, self.get_source(self.name) or ""), None
        try:
            for prepare in list(_preparations.values()):
                prepare(source)
            if source.is_rewritten:  # and so never cached, where Python would find it without us
                code = compile(ast.fix_missing_locations(source.tree), self.path, "exec", dont_inherit=True)
        except Exception as error:  # an error in the file itself comes again below, in Python's words
            warn_once(f"{self.name} runs as it was written ({type(error).__name__}: {error}).")
        exec(code or self.get_code(self.name), vars(module))  # type: ignore[arg-type]
