"""How the runner shares out time and processes, stops, and goes on."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from anydevice_conformance import printing, results, runner
from anydevice_conformance.runner import catalogue, job, journal, targets
from conformance.small_checkout import COMMAND, ran, run_without_torch
from interpreters import environment, heed_ctrl_c, run


def test_a_run_stops_at_its_deadline_and_goes_on_later(checkout):
    root = checkout(
        test_hooks="def test_it():\n    while IS_PATCHED and not (HERE / 'go').exists(): time.sleep(1)"
    )
    [tests] = run_without_torch(root, deadline=time.monotonic() + 5)
    assert all(test.patched.status is results.Status.NOT_RUN for test in tests.values())
    (root / "tests/go").touch()
    [tests] = run_without_torch(root)
    assert tests["test_it"].patched.status is results.Status.PASS
    assert not list((root / "out").glob(".unfinished-*"))


@pytest.mark.slow
def test_under_a_deadline_a_slow_suite_leaves_time_for_the_next(checkout):
    root = checkout(test_hooks="def test_slow(): time.sleep(600)", test_utils="def test_quick(): pass")
    [part] = catalogue.prepare("accelerate", {"accelerate": root}, "", ())
    parts = [replace(part, suite=suite, files=(file,)) for suite, file in zip("ab", part.files, strict=True)]
    device = results.Device("mps", "mps", "", results.Kind.SIMULATED, "mps")
    options = runner.Options(root / "out", jobs=3, deadline=time.monotonic() + 16)
    [result] = runner.run_parts(parts, [device], options, printing.new_console()).values()
    assert not result.finished
    assert [str(test.cpu.status) for test in result.tests if test.suite == "b"] == ["pass"]


def test_in_parallel_each_chosen_test_runs_once_and_the_cpu_is_shared(checkout):
    root = checkout(test_hooks="@pytest.mark.parametrize('n', 'vwxyq')\ndef test_it(n): note(n)")
    for tests in run_without_torch(root, ["mps", "mlu"], jobs=10, keywords="not q"):
        assert [str(test.cpu.status) for test in tests.values()] == ["pass"] * 4
    assert len(ran(root)) == len(set(ran(root))) == 4 * 5


def test_a_real_device_gets_one_process_at_a_time_and_each_lane_a_turn(checkout):
    root = checkout(
        test_hooks="""
        def test_alone():
            (HERE / "busy").mkdir()
            time.sleep(0.5)
            (HERE / "busy").rmdir()
        def test_slow(): time.sleep(600)
        """
    )
    parts = catalogue.prepare("accelerate", {"accelerate": root}, "", ())
    device = results.Device("mps", "mps", "", results.Kind.HARDWARE)
    options = runner.Options(root / "out", jobs=3, deadline=time.monotonic() + 15)
    [result] = runner.run_parts(parts, [device], options, printing.new_console()).values()
    assert [str(getattr(result.tests[0], mode).status) for mode in results.MODES] == ["pass"] * 3


@pytest.mark.slow
def test_a_stop_lets_a_trial_end(checkout):
    root = checkout(
        test_hooks="""
        def test_it():
            if DEVICE == "cpu":
                from hf_anydevice.ops.trials.apart import in_own_thread
                in_own_thread(lambda: (note("began"), time.sleep(2), note("ended")))
                time.sleep(600)
        """
    )
    [part] = catalogue.prepare("accelerate", {"accelerate": root}, "", ())
    records = journal.Journal(root / "journal")

    def stop_once_it_began():
        if (root / "tests/ran").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wanted = job.Job("CPU", part, records.path, timeout=600)
        job.finish(wanted, targets.variables(None, "cpu", ""), records, stop_once_it_began)
    assert [line.split()[0] for line in ran(root)] == ["began", "ended"]


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_a_run_goes_on_after_a_kill_and_after_ctrl_c(checkout):
    root = checkout(
        test_hooks="""
        @pytest.mark.parametrize("name", ["first", "kill", "interrupt", "last"])
        def test_it(name):
            if name in ("kill", "interrupt") and DEVICE == "mps" and not (HERE / name).exists():
                (HERE / name).touch()
                time.sleep(600)
            note(name)
            assert name != "last" or DEVICE == "cpu"
        """
    )
    (root / "ours.toml").write_text('[[failure]]\nreason = "Listed."\ntests = ["*[first]"]')
    arguments = [*COMMAND, "--suite", " Accelerate", "--simulate", "MPS ", "--checkout", root, "-j1"]
    arguments += [
        "--out",
        root / "out",
        "--known-failures",
        root / "ours.toml",
        "--junit",
        root / "junit.xml",
    ]

    for name, number, status in (
        ("kill", signal.SIGKILL, -signal.SIGKILL),
        ("interrupt", signal.SIGINT, 130),
    ):
        with subprocess.Popen(
            [sys.executable, *arguments], env=environment(), start_new_session=True, preexec_fn=heed_ctrl_c
        ) as process:
            wait_until(lambda: (root / "tests" / name).exists() or process.poll() is not None)  # noqa: B023
            workers = psutil.Process(process.pid).children()
            os.killpg(process.pid, number)
        assert process.returncode == status
        wait_until(lambda: not any(map(is_alive, workers)))  # noqa: B023
        with next((root / "out").glob(".unfinished-*")).open("a") as journal:
            journal.write('\n{"type": "Finished", "la')
    [path] = (root / "out").glob("*.json")
    unfinished = results.read(path)
    assert not unfinished.finished
    assert [str(test.patched.status) for test in unfinished.tests] == ["pass", "pass", "not run", "not run"]

    finished = run(*arguments, status=1)
    assert len(ran(root)) == len(set(ran(root))) == 4 * 3
    assert "Unexpected failures: 1" in finished.stdout
    assert "Unexpected passes" in finished.stdout
    assert "checkout of version 0.1, though" in finished.stdout
    assert sorted(file.name for file in (root / "out").iterdir()) == ["index.html", path.name]
    assert 'failures="1"' in (root / "junit.xml").read_text()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
