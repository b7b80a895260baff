"""`@pytest.mark.simulate(PROFILE, VARIABLE=value…)` runs a test in a process of its own, on that device.

The processes are forked from one that has imported torch, which saves seconds a test.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from interpreters import environment

sys.path.append(str(Path(__file__).parent))

from simulated_process import run_test


def pytest_configure(config):
    config.addinivalue_line("markers", "simulate(profile, **variables): run on this simulated device")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not (marker := pyfuncitem.get_closest_marker("simulate")):
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "filelock", "platformdirs"])
    with mock.patch.dict(os.environ, environment(HF_ANYDEVICE="0"), clear=True):
        multiprocessing.forkserver.ensure_running()
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    with ProcessPoolExecutor(1, context) as process:
        test = (pyfuncitem.path, pyfuncitem.originalname, arguments)
        failure = process.submit(run_test, *test, *marker.args, marker.kwargs).result()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True
