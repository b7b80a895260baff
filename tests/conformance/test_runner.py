"""The runner, on small checkouts whose tests misbehave on purpose."""

import http.server
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import replace

import psutil
import pytest

from anydevice_conformance import printing, results, runner
from anydevice_conformance.errors import ConformanceError
from anydevice_conformance.runner import catalogue, job, journal, network, targets
from anydevice_conformance.runner.attribution import find_fix
from interpreters import environment, heed_ctrl_c, run, run_code

COMMAND = ["-m", "hf_anydevice.cli", "conformance", "run"]
PREAMBLE = """\
import os, pathlib, time, pytest
DEVICE, IS_PATCHED = os.environ["ANYDEVICE_CONFORMANCE_DEVICE"], os.environ["HF_ANYDEVICE"] == "1"
HERE = pathlib.Path(__file__).parent
def note(name):
    with (HERE / "ran").open("a") as file:
        print(name, DEVICE, IS_PATCHED, file=file)
"""


@pytest.fixture
def checkout(tmp_path):
    def make(library="accelerate", **files):
        (tmp_path / "src" / library).mkdir(parents=True)
        (tmp_path / "src" / library / "__init__.py").write_text('__version__ = "0.1"')
        for name, code in files.items():
            path = tmp_path / "tests" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(PREAMBLE + textwrap.dedent(code))
        return tmp_path

    return make


def run_without_torch(root, devices=("mps",), library="accelerate", **settings):
    """Skips the search for a device, which loads torch. Gives each device's tests by name."""
    options = runner.Options(root / "out", **settings)
    parts = catalogue.prepare(library, {library: root}, options.keywords, options.tests)
    found = [results.Device(name, name, name, results.Kind.SIMULATED, name) for name in devices]
    written = runner.run_parts(parts, found, options, printing.new_console())
    return [{test.id.rpartition("::")[2]: test for test in results.read(path).tests} for path in written]


def ran(root):
    return (root / "tests/ran").read_text().splitlines()


def test_statuses_stay_distinct_and_a_crash_or_a_hang_costs_one_test(checkout):
    root = checkout(
        test_hooks="""
        def test_fails(): assert 1 == 2
        def test_error(no_such_fixture): pass
        def test_skips(): pytest.skip("not today")
        def test_crashes():
            if IS_PATCHED:
                if os.fork() == 0:  # it keeps the worker's pipes open
                    (HERE / "forked").write_text(str(os.getpid()))
                    time.sleep(600)
                    os._exit(0)
                while not (HERE / "forked").exists(): time.sleep(0.01)
                os.write(2, b"last words\\n")
                os.abort()
        def test_hangs():
            if IS_PATCHED: time.sleep(600)
        def test_hangs_with_the_gil():
            if IS_PATCHED: __import__("ctypes").PyDLL(None).sleep(600)
        def test_hangs_after_failing(request):
            if IS_PATCHED: request.addfinalizer(lambda: time.sleep(600))
            assert not IS_PATCHED
        def test_leaves():
            if IS_PATCHED: os._exit(0)
        def test_prints_and_reads(): os.write(1, b"{}\\n"); assert os.read(0, 1) == b""
        """,
        test_offload="assert DEVICE == 'cpu', 'no import'\ndef test_in_a_broken_file(): pass",
        test_utils="import no_such_module",
    )
    [tests] = run_without_torch(root, timeout=3)
    assert {name: f"{t.cpu.status}, {t.patched.status}: {t.verdict}" for name, t in tests.items()} == {
        "test_fails": "fail, fail: fails on the CPU too",
        "test_error": "error, error: fails on the CPU too",
        "test_skips": "skip, skip: skip",
        "test_crashes": "pass, crash: broken by a fix",
        "test_hangs": "pass, timeout: broken by a fix",
        "test_hangs_with_the_gil": "pass, timeout: broken by a fix",
        "test_hangs_after_failing": "pass, timeout: broken by a fix",
        "test_leaves": "pass, crash: broken by a fix",
        "test_prints_and_reads": "pass, pass: pass",
        "test_in_a_broken_file": "pass, error: unexpected failure",
        "accelerate/tests/test_utils.py": "error, error: unexpected failure",
    }
    assert tests["test_fails"].patched.message.startswith("assert 1 == 2")
    assert tests["test_skips"].patched.message == "not today"
    assert "last words" in tests["test_crashes"].patched.message
    assert "test_hangs" in tests["test_hangs"].patched.message  # where it stood
    assert "last words" not in tests["test_leaves"].patched.message


def test_a_fix_is_blamed_only_for_a_failure_that_repeats(checkout):
    root = checkout(
        test_hooks="""
        def is_first_time(name):
            note(name)
            return (HERE / "ran").read_text().count(f"{name} {DEVICE} {IS_PATCHED}") == 1
        def test_always(): assert not IS_PATCHED
        def test_once(): assert not (IS_PATCHED and is_first_time("once"))
        def test_first_stock(): assert not IS_PATCHED and is_first_time("lucky")
        """
    )
    [tests] = run_without_torch(root)
    assert {(str(t.stock.status), str(t.patched.status)) for t in tests.values()} == {("pass", "fail")}
    assert [t.verdict is results.Verdict.REGRESSION for t in tests.values()] == [True, False, False]
    assert "passed with the fixes" in tests["test_once"].doubt
    assert "also failed without" in tests["test_first_stock"].doubt


def test_a_test_that_sets_no_seed_draws_the_same_numbers_in_every_lane(checkout):
    root = checkout(
        test_hooks="""
        import random, numpy, torch
        own = random.Random()
        def test_draws_only_when_patched():
            if IS_PATCHED: random.random(), own.random(), numpy.random.rand(), torch.rand(1)
        def test_it():
            numbers = random.random(), own.random(), numpy.random.rand(), torch.rand(1).item(), hash("a")
            note("/".join(map(str, numbers)))
        """
    )
    run_without_torch(root, jobs=3)
    draws = [line.split()[0] for line in ran(root)]
    assert (len(draws), len(set(draws))) == (3, 1)


def test_a_hub_that_never_answers_is_given_up():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert not network.answers(f"http://127.0.0.1:{silent.getsockname()[1]}", seconds=0.2)
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as refusing:
        threading.Thread(target=refusing.handle_request, daemon=True).start()
        assert network.answers(f"http://127.0.0.1:{refusing.server_port}", seconds=60)


def test_a_crash_during_collection_is_every_test_s_outcome(checkout):
    [tests] = run_without_torch(checkout(test_hooks="IS_PATCHED and os.abort()\ndef test_it(): pass"))
    assert {name: f"{t.stock.status}, {t.patched.status}" for name, t in tests.items()} == {
        "test_it": "pass, crash"
    }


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


def test_tests_find_the_commands_of_an_environment_that_is_not_activated(checkout, monkeypatch):
    monkeypatch.setenv("PATH", os.defpath)
    root = checkout(
        test_hooks="""
        import shutil, sys
        def test_it(): assert shutil.which("accelerate").startswith(sys.prefix)
        """
    )
    [tests] = run_without_torch(root)
    assert tests["test_it"].patched.status is results.Status.PASS


def test_a_checkout_of_transformers_brings_its_own_tests(checkout):
    root = checkout("transformers", **{"utils/test_cache_utils": "def test_a(): pass\ndef test_ab(): pass"})
    wanted = "transformers/tests/utils/test_cache_utils.py::test_a"
    [tests] = run_without_torch(root, library="transformers", tests=[wanted])
    assert [(test.id, str(test.verdict)) for test in tests.values()] == [(wanted, "pass")]


@pytest.mark.parametrize(("keywords", "words"), [("absent", "no test is selected"), ("a and", "-k takes")])
def test_a_selection_of_nothing_is_a_wrong_call(keywords, words, checkout):
    root = checkout(test_hooks="def test_it(): pass")
    with pytest.raises(ConformanceError, match=words):
        run_without_torch(root, keywords=keywords)
    assert list((root / "out").iterdir()) == []


def test_a_result_names_nothing_private(checkout, monkeypatch):
    monkeypatch.setenv("LOGNAME", "window")
    root = checkout(
        test_hooks="""
        def test_it(): raise OSError("window cannot read /data/My Vision/a.bin: expected 3 float16")
        @pytest.mark.feature("zorblax")
        @pytest.mark.parametrize("name", ["/data/vision", "vision-zorblax", "float16-3"])
        def test_load(name): pytest.skip(name)
        def test_zorblax(): pass
        """
    )
    (root / "ours.toml").write_text('[[failure]]\nreason = "Ask ada@example.org."\ntests = ["*test_it"]')
    [tests] = run_without_torch(root, known_failures=root / "ours.toml")
    hidden = ["test_load[<hidden>]", "test_load[<hidden>] #2", "test_load[float16-3]", "<hidden>"]
    assert list(tests) == ["test_it", *hidden]
    message = tests["test_it"].stock.message
    assert message.startswith("OSError: <hidden> cannot read <path>: expected 3 float16")
    assert "test_hooks.py:8: in test_it" in message
    [text] = [path.read_text().lower() for path in (root / "out").iterdir()]
    assert [word for word in ("window", "vision", "zorblax", "example", root.name) if word in text] == []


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


def test_the_fix_that_mends_an_upstream_test_is_found(checkout, monkeypatch):
    root = checkout(
        test_hooks="""
        def test_it():
            if DEVICE != "cpu":
                import torch
                torch.poisson(torch.ones(1, device=DEVICE))
        """
    )
    [tests] = run_without_torch(root)
    assert tests["test_it"].mended_by == ("missing-operators",)
    monkeypatch.setenv("HF_ANYDEVICE_SKIP", "missing-operators")
    [tests] = run_without_torch(root)
    assert tests["test_it"].verdict is results.Verdict.FAILURE


@pytest.mark.parametrize("likely", ["", "c", "g"])
def test_the_search_finds_a_fix_that_is_needed_and_invents_none(likely):
    for needed in "abcdefg":
        assert find_fix("abcdefg", likely, lambda without: needed in without) == needed  # noqa: B023
    assert find_fix("abcdefg", likely, lambda without: {"a", "b"} <= set(without)) is None


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ([], {}, "conformance run --simulate mps"),
        (["--simulate", "tpu"], {}, "mps, rocm, mlu"),
        ([], {"HF_ANYDEVICE_DEVICE": "mps"}, "cannot reach"),
        (["--simulate", "mps"], {"HF_ANYDEVICE_SKIP": "rng"}, "checkpoint-rng"),
        (
            ["--suite", "smok"],
            {},
            "smoke, runtime, fixes, accelerate, transformers, architectures, kernels, harmless, peft, trl",
        ),
        (["--checkout", "."], {}, "is no checkout"),
    ],
)
def test_a_wrong_call_says_what_would_be_right(arguments, variables, words, tmp_path):
    refused = run(*COMMAND, *arguments, status=2, cwd=tmp_path, **variables)
    assert words in refused.stderr
    assert "Traceback" not in refused.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_missing_extra_is_named():
    code = """
        import sys
        from hf_anydevice.cli import main
        sys.modules["msgspec"] = None
        sys.exit(main(["conformance", "run"]))
    """
    message = run_code(code, status=2).stderr
    assert "hf-anydevice[conformance]" in message
    assert message.endswith(" msgspec\n")


def test_the_cpu_lane_of_a_mac_sees_no_gpu():
    code = """
        from anydevice_conformance.runner import worker
        worker._hide_mps()
        from accelerate.test_utils.testing import torch_device
        from accelerate import Accelerator
        print(torch_device, Accelerator().device)
    """
    assert run_code(code, simulate="mps", HF_ANYDEVICE="0").stdout.split() == ["cpu", "cpu"]
