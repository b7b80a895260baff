"""Runs the steps named on the command line, and prints what is patched after each `look`."""

import contextlib
import importlib
import inspect
import json
import os
import pickle
import sys

import hf_anydevice

LIBRARIES = ("torch", "accelerate", "transformers", "safetensors")
PACKAGE = os.path.dirname(hf_anydevice.__file__)  # noqa: PTH120


def attributes():
    """Every name in the libraries' modules and classes. It reads only `vars`, which wakes nothing lazy."""
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] not in (*LIBRARIES, "torch_mlu", "__main__") or module is None:
            continue
        for name, value in list(vars(module).items()):
            yield f"{module_name}.{name}", value
            if issubclass(type(value), type) and vars(value).get("__module__") == module_name:
                for member, inner in list(vars(value).items()):
                    yield f"{module_name}.{name}.{member}", inner


def layers_of_ours(value):
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    elif type(value) is property:
        value = value.fget
    elif type(value).__name__ == "cached_property":
        value = getattr(value, "func", None) or value.fget
    layers = 0
    while type(value) is type(layers_of_ours):
        layers += value.__code__.co_filename.startswith(PACKAGE)
        value = getattr(value, "__wrapped__", None)
    return layers


def python_kernels():
    import torch

    dump = torch._C._dispatch_dump
    names = ("aten::poisson", "aten::adaptive_avg_pool2d", "aten::scaled_dot_product_attention")
    return sum(dump(name).count(PACKAGE) for name in names)


def look():
    return {
        "patched": {name: layers for name, value in attributes() if (layers := layers_of_ours(value))},
        "kernels": python_kernels(),
        "states": {status.name: status.state for status in hf_anydevice.status()},
    }


def telltales():
    """How each wrapped function can be told from its original."""
    found, codes = [], {}
    for name, value in attributes():
        if inspect.isfunction(value) and layers_of_ours(value) and hasattr(value, "__wrapped__"):
            original = value.__wrapped__
            if codes.setdefault(id(value.__code__), value) is not value:
                found.append(f"{name} shares its code")
            if inspect.isfunction(original) and inspect.getfullargspec(value) != inspect.getfullargspec(
                original
            ):
                found.append(f"{name} has other parameters")
            try:
                assert b"anydevice" not in pickle.dumps(value)
            except pickle.PicklingError as error:
                found.append(f"{name}: {error}")
    assert len(codes) > 20
    return found


def import_libraries():
    for module in os.environ["MODULES"].split():
        with contextlib.suppress(ImportError):  # not in this release
            importlib.import_module(module)
    global bound_early
    from accelerate.utils.memory import should_reduce_batch_size as bound_early


def main(steps):
    assert not any(name in sys.modules for name in LIBRARIES)
    remembered, seen = {}, []
    for step in steps:
        if step == "import":
            import_libraries()
        elif step == "torch":
            importlib.import_module("torch")
        elif step == "remember":
            remembered = {
                name: value for name, value in attributes() if callable(value) or layers_of_ours(value)
            }
        elif step == "compare":
            now = dict(attributes())
            seen.append([name for name, value in remembered.items() if now.get(name) is not value])
        elif step == "telltales":
            seen.append(telltales())
        elif step == "look":
            seen.append(look())
        else:
            getattr(hf_anydevice, step)()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1:])
