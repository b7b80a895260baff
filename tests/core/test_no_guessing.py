"""Only the files that pyproject.toml lists may read frames or bytecode, or subclass Tensor.

ruff's TID251 finds the functions that do so. This finds the attributes and classes, which it cannot see.
"""

import ast
from pathlib import Path

import msgspec
import pytest

ROOT = Path(__file__).parents[2]
LINT = msgspec.toml.decode((ROOT / "pyproject.toml").read_bytes())["tool"]["ruff"]["lint"]
ALLOWED = {name for name in LINT["per-file-ignores"] if name.startswith("adapters/")}
BANNED_FUNCTIONS = {name.rpartition(".")[2] for name in LINT["flake8-tidy-imports"]["banned-api"]}
INSIDES = {"co_names", "co_consts", "co_code", "__closure__", "f_back", "f_locals", "f_globals", "tb_frame"}


def last_name(node):
    return getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)


def looks_inside(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ClassDef) and {"Tensor", "Parameter"} & set(map(last_name, node.bases)):
            return True
        if isinstance(node, ast.Attribute | ast.Constant) and last_name(node) in INSIDES:
            return True
    return False


@pytest.mark.parametrize(
    "source",
    ["class Lazy(torch.Tensor): pass", "f.__code__.co_names", "getattr(f, '__closure__')", "e.tb_frame"],
)
def test_each_kind_is_found(source):
    assert looks_inside(source)


def test_no_other_file_looks_inside():
    files = (ROOT / "adapters").rglob("*.py")
    found = {file.relative_to(ROOT).as_posix() for file in files if looks_inside(file.read_bytes())}
    assert found - ALLOWED == set()


@pytest.mark.parametrize("name", sorted(ALLOWED))
def test_each_exception_is_still_needed(name):
    source = (ROOT / name).read_text(encoding="utf-8")
    assert looks_inside(source) or any(f"{function}(" in source for function in BANNED_FUNCTIONS)
