"""The shipped suites, through the command, on simulated devices."""

from pathlib import Path

import pytest

from anydevice_conformance import results
from interpreters import run
from stored_passes import assert_still_pass


def conformance_run(folder, *arguments, **variables):
    finished = run("-m", "hf_anydevice.cli", "conformance", "run", "--out", folder, *arguments, **variables)
    [result] = map(results.read, folder.glob("*.json"))
    return result, finished.stdout


def passed(result, mode="patched"):
    outcomes = ((test.id, getattr(test, mode)) for test in result.tests)
    return [name for name, outcome in outcomes if outcome and outcome.status is results.Status.PASS]


def test_smoke_shows_stock_failing_and_patched_passing_with_no_network(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    result, printed = conformance_run(tmp_path, "--simulate", "mps", **offline)
    assert "small random model" in printed
    assert "mps (simulated)" in printed
    assert (result.device.kind, result.finished) == (results.Kind.SIMULATED, True)
    assert [(str(test.stock.status), str(test.patched.status), *test.mended_by) for test in result.tests] == [
        ("pass", "pass"),
        ("fail", "pass", "checkpoint-rng"),
        ("fail", "pass", "trainer-resume-rng"),
        ("fail", "pass", "trainer-memory-metrics"),
        ("fail", "pass", "trainer-tf32"),
    ]
    assert "test_reports_memory" in (tmp_path / "index.html").read_text()


@pytest.mark.stores_passes
def test_a_short_subset_of_the_tests_of_accelerate(tmp_path):
    files = [f"--test=accelerate/tests/test_{name}.py" for name in ("hooks", "offload", "optimizer")]
    result, _ = conformance_run(tmp_path, "--simulate", "mps", *files)
    assert_still_pass("accelerate-subset-mps", passed(result))


@pytest.mark.slow
def test_share_leaves_one_file_in_the_time_given(tmp_path, empty_cache):
    finished = run(
        "-m", "hf_anydevice.cli", "conformance", "share", "--minutes=2", simulate="mps", cwd=tmp_path
    )
    [path] = tmp_path.iterdir()
    result = results.read(path)
    assert path.name in finished.stdout
    assert result.device.kind is results.Kind.SIMULATED
    assert {test.suite for test in result.tests} <= {"runtime", "kernels", "harmless", "fixes"}
    assert (result.errata["attention-refuses-dropout"], result.errata["small-variance"]) == (
        "worked round",
        "absent",
    )
    assert "about 2 min" in finished.stderr
    steps = ["runtime on", "probes of known", "trials of our", "decoding speed", "on CPU"]
    assert sorted(steps, key=finished.stderr.index) == steps
    assert result.kernels["Q4_K"].rung == "plain torch"
    assert [decoder.tokens_per_second > 0 for decoder in result.decoding.decoders] == [True, True]
    assert str(Path.home()) not in path.read_text()


@pytest.mark.slow
@pytest.mark.stores_passes
@pytest.mark.parametrize("profile", ["mps", "rocm", "mlu"])
@pytest.mark.parametrize("suite", ["runtime", "accelerate", "transformers", "architectures"])
def test_a_whole_suite_has_no_unexpected_outcome(suite, profile, tmp_path):
    result, _ = conformance_run(tmp_path, "--suite", suite, "--simulate", profile)
    assert not result.verdicts()[results.Verdict.UNEXPECTED_PASS]
    # The suite `runtime` runs without the fixes. Every device runs the same architectures.
    list_name = suite if suite == "architectures" else f"{suite}-{profile}"
    assert_still_pass(list_name, passed(result, "stock" if suite == "runtime" else "patched"))
