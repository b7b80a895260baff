"""What the runner selects and records, and how it refuses a wrong call."""

import http.server
import os
import socket
import threading

import pytest

from anydevice_conformance import printing, results, runner
from anydevice_conformance.errors import ConformanceError
from anydevice_conformance.runner import catalogue, network
from conformance.small_checkout import COMMAND, run_without_torch
from interpreters import run, run_code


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
        if DEVICE == "cpu":
            def test_on_the_cpu_alone(): pass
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
        "test_on_the_cpu_alone": "pass, skip: skip",
        "test_prints_and_reads": "pass, pass: pass",
        "test_in_a_broken_file": "pass, error: unexpected failure",
        "accelerate/tests/test_utils.py": "error, error: unexpected failure",
    }
    assert tests["test_fails"].patched.message.startswith("assert 1 == 2")
    assert tests["test_skips"].patched.message == "not today"
    assert "last words" in tests["test_crashes"].patched.message
    assert "test_hangs" in tests["test_hangs"].patched.message  # where it stood
    assert "last words" not in tests["test_leaves"].patched.message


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


@pytest.mark.parametrize(("in_software", "status"), [(False, "pass"), (True, "skip")])
def test_only_a_software_renderer_is_spared_the_large_tests(in_software, status, checkout):
    root = checkout(test_hooks="@pytest.mark.large\ndef test_large(): pass\ndef test_small(): pass")
    parts = catalogue.prepare("accelerate", {"accelerate": root}, "", (), in_software)
    device = results.Device("mps", "mps", "", results.Kind.SOFTWARE if in_software else results.Kind.HARDWARE)
    options = runner.Options(root / "out")
    [result] = runner.run_parts(parts, [device], options, printing.new_console()).values()
    assert [str(test.patched.status) for test in result.tests] == [status, "pass"]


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


def test_a_reason_of_ours_is_kept_whole(checkout, monkeypatch):
    monkeypatch.setenv("LOGNAME", "names")
    code = "class AcceleratorTester:\n    def test_accelerator_can_be_reinstantiated(self): assert False"
    root = checkout(test_accelerator=f"{code}\n    __test__ = True")
    [tests] = run_without_torch(root, ["mlu"])
    [test] = tests.values()
    assert test.known.reason == "The test compares the device with a closed list of names, which lacks mlu."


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
