"""A small checkout of a library, whose tests misbehave on purpose, and a run of it."""

import textwrap

from anydevice_conformance import printing, results, runner
from anydevice_conformance.runner import catalogue

COMMAND = ["-m", "hf_anydevice.cli", "conformance", "run"]


PREAMBLE = """\
import os, pathlib, time, pytest
DEVICE, IS_PATCHED = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"], os.environ["HF_ANYDEVICE"] == "1"
HERE = pathlib.Path(__file__).parent
def note(name):
    with (HERE / "ran").open("a") as file:
        print(name, DEVICE, IS_PATCHED, file=file)
"""


def write(root, library="accelerate", **files):
    (root / "src" / library).mkdir(parents=True)
    (root / "src" / library / "__init__.py").write_text('__version__ = "0.1"')
    for name, code in files.items():
        path = root / "tests" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PREAMBLE + textwrap.dedent(code))
    return root


def run_without_torch(root, devices=("mps",), library="accelerate", **settings):
    """Skips the search for a device, which loads torch. Gives each device's tests by name."""
    options = runner.Options(root / "out", **settings)
    parts = catalogue.prepare(library, {library: root}, options.keywords, options.tests)
    found = [results.Device(name, name, name, results.Kind.SIMULATED, name) for name in devices]
    written = runner.run_parts(parts, found, options, printing.new_console())
    return [{test.id.rpartition("::")[2]: test for test in results.read(path).tests} for path in written]


def ran(root):
    return (root / "tests/ran").read_text().splitlines()
