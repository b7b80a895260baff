"""Which operators a device lacks, according to the dispatch table that ships in torch's wheel."""

from __future__ import annotations

import importlib.resources
import json
from pathlib import Path

import torch

from . import build, native
from .errors import SimulatorError


def _summarize(output: Path) -> None:
    import yaml

    source = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    table = {}
    for entry in yaml.safe_load(source.read_text(encoding="utf-8")):
        keys = [key.strip() for group in entry.get("dispatch") or () for key in group.split(",")]
        table[entry["func"].partition("(")[0]] = (keys, entry.get("structured_delegate"))
    output.write_text(json.dumps(table), encoding="utf-8")


def _table() -> dict[str, tuple[list[str], str | None]]:
    return json.loads(build.cached("operators.json", b"", _summarize).read_bytes())


def lacking(key: str) -> set[str]:
    """The operators that have a CPU kernel and none for this dispatch key."""
    table = _table()
    names = set()
    for name, (own, delegate) in table.items():
        keys = {*own, *(table[delegate][0] if delegate else ())}
        if "CPU" in keys and key not in keys and not any(other.startswith("Composite") for other in keys):
            names.add(name)
    from_python = native.with_kernel_for(key)  # torch registers a few kernels there
    return names - from_python - delegating_to(from_python)


def having(key: str) -> set[str]:
    return {name for name, (keys, _) in _table().items() if key in keys}


def delegating_to(names: set[str]) -> set[str]:
    """Structured operators have no kernel of their own: they run, and fail, as their `out=` form."""
    return {name for name, (_, delegate) in _table().items() if delegate in names}


def with_formulas_only(names: set[str]) -> set[str]:
    """Those among `names` of which torch can compute every overload from other operators."""
    kinds = ("ImplicitAutograd", "ExplicitAutograd", "ExplicitAutogradNonFunctional")
    formulas = set().union(*(native.with_kernel_for(f"Composite{kind}") for kind in kinds))
    needing_kernels = {name.partition(".")[0].rstrip("_") for name in names - formulas}
    return {name for name in names if name.partition(".")[0].rstrip("_") not in needing_kernels}


def overloads(wanted: tuple[str, ...]) -> set[str]:
    """All overloads that these names stand for."""
    every = [
        op.removeprefix("aten::") for op in torch._C._dispatch_get_all_op_names() if op.startswith("aten::")
    ]
    names: set[str] = set()
    for name in wanted:
        matches = {op for op in every if name in (op.lower(), op.partition(".")[0].lower())}
        if not matches:
            raise SimulatorError(
                f"missing={name}: torch has no such operator. Use a name from torch.ops.aten."
            )
        names |= matches
    return names
