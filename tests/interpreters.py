"""Runs code in a fresh interpreter: a simulated device, like a real one, is chosen before torch loads."""

import os
import signal
import subprocess
import sys
import textwrap


def environment(simulate=None, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_ANYDEVICE")}
    chosen = {"HF_ANYDEVICE_SIMULATE": simulate} if simulate else {}
    if simulate:
        chosen["HF_ANYDEVICE_KERNELS"] = "0"  # each would cost a compile, and tests/kernels asks for them
    if simulate and simulate.startswith("rocm"):
        chosen["USE_HUB_KERNELS"] = "0"  # no simulated card could run AMD's Hub kernels
    return {**inherited, "OMP_NUM_THREADS": "1", **chosen, **variables}


def heed_ctrl_c():
    """A `preexec_fn`. The children of a shell's background job would ignore SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(*arguments, simulate=None, status=0, cwd=None, **variables):
    """`python ARGUMENTS`, which must exit with `status` unless that is None."""
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(simulate, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        check=False,
    )
    assert status in (None, finished.returncode), finished.stdout + finished.stderr
    return finished


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)
