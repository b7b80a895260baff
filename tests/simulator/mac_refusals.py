"""Runs torch's OpInfo samples for each operator and type that torch's own tests expect a Mac to lack.

Usage: mac_refusals.py OUTPUT. It writes JSON: for each pair, the first error on the device, or null.
An entry without types stands for float32. Pairs that the CPU cannot run are left out, as torch's tests do.
"""

import ast
import inspect
import json
import sys
import warnings
from pathlib import Path

import torch
from opinfo_sweep import DEVICE, copied
from torch.testing._internal import common_mps
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_map


def listed():
    """The list is a local variable of a function that exists only on a Mac, so it is read from the source."""
    for node in ast.walk(ast.parse(inspect.getsource(common_mps))):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == "UNIMPLEMENTED_XFAILLIST":
                return eval(ast.unparse(node.value), {"torch": torch})
    raise LookupError("this torch has no UNIMPLEMENTED_XFAILLIST")


def first_error(info, dtype):
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", dtype):
        call = ((sample.input, *sample.args), sample.kwargs)
        try:
            arguments, options = tree_map(lambda value: copied(value, DEVICE), call)
            info(*arguments, **options)
        except (RuntimeError, TypeError) as error:
            return f"{type(error).__name__}: {error}"
    return None


def main(output):
    warnings.simplefilter("ignore")
    lacking, outcomes = listed(), {}
    for info in op_db:
        if (key := info.name + info.variant_test_name) in lacking:
            for dtype in lacking[key] or [torch.float32]:
                if info.supports_dtype(dtype, "cpu"):
                    outcomes[f"{info.full_name} {str(dtype).removeprefix('torch.')}"] = first_error(
                        info, dtype
                    )
    Path(output).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
