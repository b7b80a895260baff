"""Refactors the imported libraries as upstream might, and prints each fix that then retires by mistake.

No step changes what the libraries do, so every gap that was there still is.
"""

import contextlib
import dataclasses
import enum
import inspect
import json
import logging
import re
import sys

import hf_anydevice
from hf_anydevice._catalogue import catalogue
from hf_anydevice.cli.fixes import _import_libraries
from hf_anydevice.patching import Registry


def state_of(fix):
    from hf_anydevice import backends

    wanted = {*fix.waits_for, "accelerate", "transformers", "transformers.models.auto", "torch"}
    wanted |= {module.removesuffix(".*") for module in fix.waits_for}
    wanted |= {module.partition(".")[0] for module in fix.waits_for}
    for family in (module.removesuffix("*") for module in fix.waits_for if module.endswith("*")):
        wanted |= set([name for name in sys.modules if name.startswith(family)][:1])
    registry = Registry([fix], wanted.intersection(sys.modules).__contains__)
    registry.start(backends.current(), ())
    try:
        return registry.status(None, ())[0].state
    finally:
        registry.stop()


def places_of(fix):
    """Each (module or class, name) of the fix's modules that the fix's own file has a word for."""
    words = set(re.findall(r"\w+", inspect.getsource(inspect.getmodule(fix.repair))))
    for module in filter(None, map(sys.modules.get, fix.waits_for)):
        if module.__name__ != "torch":  # its names are public, and the fixes themselves run on them
            classes = [
                value
                for name, value in vars(module).items()
                if name in words and inspect.isclass(value) and not issubclass(value, enum.Enum)
            ]
            for owner in (module, *(cls for cls in classes if cls.__module__ == module.__name__)):
                names = words.intersection(vars(owner)).difference(["__name__", "__module__", "__dict__"])
                yield from ((owner, name) for name in sorted(names))


def with_its_body_moved(value):
    """Its code no longer has any of its words."""
    if isinstance(value, classmethod | staticmethod):
        return type(value)(with_its_body_moved(value.__func__))
    if isinstance(value, property):
        return value.getter(with_its_body_moved(value.fget))
    return (
        (lambda *arguments, **options: value(*arguments, **options)) if inspect.isfunction(value) else value
    )


@contextlib.contextmanager
def replaced(owner, name, new_name, change):
    value = vars(owner)[name]
    delattr(owner, name)
    setattr(owner, new_name, change(value))
    try:
        yield
    finally:
        delattr(owner, new_name)
        setattr(owner, name, value)


def refactorings(fix):
    places = list(places_of(fix))
    for owner, name in places:
        with replaced(owner, name, f"{name}_renamed", lambda value: value):
            yield f"{name} renamed", fix
    with contextlib.ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(replaced(owner, name, name, with_its_body_moved))
        yield "bodies moved", fix
    if all("." in module and "*" not in module for module in fix.waits_for):
        yield (
            "modules moved",
            dataclasses.replace(fix, waits_for=tuple(f"{name}_old" for name in fix.waits_for)),
        )


def main():
    _import_libraries()
    applied = {status.name for status in hf_anydevice.status() if status.state == "applied"}
    hf_anydevice.deactivate()
    logging.disable()
    outcomes = [
        (fix.name, what, state_of(changed))
        for fix in catalogue()
        if fix.name in applied
        for what, changed in refactorings(fix)
    ]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
