"""The result format, and the commands that read it."""

import copy
import gzip
import json
from xml.etree import ElementTree

import pytest

from anydevice_conformance import junit, results, totals
from anydevice_conformance.dashboard.columns import columns_of


def test_the_sample_of_version_1_gives_each_verdict(sample_path):
    assert [str(test.verdict) for test in results.read(sample_path).tests] == [
        "pass",
        "mended",
        "unexpected failure",
        "fails on the CPU too",
        "broken by a fix",
        "known failure",
        "does not apply",
        "unexpected pass",
        "skip",
        "not run",
        "pass",
    ]


def test_what_is_written_is_the_format_of_the_sample(sample, sample_path, tmp_path):
    results.write(results.read(sample_path), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == sample
    assert [path.name for path in tmp_path.iterdir()] == ["again.json"]


def test_a_file_that_cannot_be_imported_is_never_blamed_on_upstream():
    error = results.Outcome(results.Status.ERROR)
    assert results.Test("accelerate/tests/test_b.py", "", error, error, error).verdict in results.UNEXPECTED


def test_one_error_is_one_cause_and_wrong_results_are_told_apart():
    def failing(message, fix):
        passed = results.Outcome(results.Status.PASS)
        return results.Test(
            "smoke/a.py::b", "", passed, results.Outcome(results.Status.FAIL, message), passed, (fix,)
        )

    tests = [
        failing(f"ValueError: no card {number}\n  line {number}", f"fix-{number}") for number in (0, 1, 12)
    ]
    tests += [failing("AssertionError: not close", fix) for fix in ("rng", "precision")]
    tests += [failing(f"RuntimeError: \n  no {what}", "kernels") for what in ("library", "driver")]
    tally = totals.tally(tests)
    assert tally.figures == [0, 7, 0, 0, 0]
    assert [count for _, count in tally.reasons(totals.Standing.MENDED)] == [3, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("message", "is_network"),
    [
        ("OSError: We couldn't connect to 'https://huggingface.co' to load the files", True),
        ("ValueError: no kernel\n\nE   huggingface_hub.errors.LocalEntryNotFoundError: not cached", True),
        ("ValueError: no kernel\n\n    except LocalEntryNotFoundError:", False),
    ],
)
def test_a_failure_of_the_network_is_not_run_and_mends_nothing(message, is_network):
    passed, failed = results.Outcome(results.Status.PASS), results.Outcome(results.Status.FAIL, message)
    test = results.Test("fixes/a.py::b", "", passed, failed, passed)
    assert str(test.verdict) == ("pass" if is_network else "mended")
    assert totals.place_of(test).standing == ("passed" if is_network else "mended")
    test.patched = failed
    assert totals.place_of(test).standing == ("not run" if is_network else "failed")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_saved_on_windows_reads_the_same(encoding, sample_path, saved):
    resaved = saved(sample_path.read_text().replace("\n", "\r\n").encode(encoding))
    assert results.read(resaved) == results.read(sample_path)


BAD_FILES = {
    "cut": (lambda sample: json.dumps(sample).encode()[:900], "cut short"),
    "empty": (lambda sample: b"", "cut short"),
    "packed": (lambda sample: gzip.compress(json.dumps(sample).encode()), "not text"),
    "foreign": (lambda sample: {"version": 1, "tests": []}, "not a conformance result"),
    "list": (lambda sample: [sample], "not a conformance result"),
    "nested": (lambda sample: b'{"a":' * 200_000, "not a conformance result"),
    "newer": (lambda sample: sample | {"version": 2, "tests": "changed"}, "format version 2"),
    "status": (
        lambda sample: sample | {"tests": [{"id": "a", "feature": "", "cpu": {"status": "?"}}]},
        "damaged",
    ),
    "twice": (lambda sample: sample | {"tests": sample["tests"] * 2}, "twice"),
}


@pytest.mark.parametrize("kind", [*BAD_FILES, "oversized", "missing"])
def test_a_bad_result_is_refused_by_name_and_the_dashboard_stays(
    kind, sample, sample_path, saved, conformance, tmp_path
):
    bad, words = tmp_path / "theirs.json", "No such file"
    if kind in BAD_FILES:
        make, words = BAD_FILES[kind]
        saved(make(sample), bad.name)
    elif kind == "oversized":
        words = "128 MiB"
        with bad.open("wb") as file:
            file.truncate(results.MAX_BYTES + 1)
    conformance("report", sample_path, "--out", tmp_path / "site")
    page = (tmp_path / "site/index.html").read_bytes()

    for arguments in (
        ["report", sample_path, bad, "--out", tmp_path / "site"],
        ["add", sample_path, bad, "--into", tmp_path / "site"],
        ["diff", sample_path, bad],
    ):
        printed = conformance(*arguments, status=2)
        assert "theirs.json" in printed
        assert words in printed
    assert [path.read_bytes() for path in (tmp_path / "site").iterdir()] == [page]


def test_a_place_that_cannot_be_written_is_named(sample_path, saved, conformance):
    assert "cannot write" in conformance("report", sample_path, "--out", saved(b"a file"), status=2)


def test_runs_of_one_device_share_a_column_and_the_latest_outcome_wins(sample, saved):
    first, second = copy.deepcopy(sample["tests"][:2])
    first["patched"]["status"], second["patched"]["status"] = "fail", "not run"
    later = sample | {"started": "2026-12-26T00:00:00Z", "tests": [first, second]}
    real = sample | {"device": sample["device"] | {"kind": "hardware", "profile": ""}}
    older_line = sample | {"environment": sample["environment"] | {"packages": {"transformers": "4.57.6"}}}

    columns = columns_of(results.read(saved(run)) for run in (later, older_line, sample, real, sample))
    assert [(column.label, len(column.runs)) for column in columns] == [
        ("Apple GPU (hardware)", 1),
        ("Apple GPU (simulated, transformers 5.27.1)", 2),
        ("Apple GPU (simulated, transformers 4.57.6)", 1),
    ]
    assert [str(columns[1].tests[test["id"]].patched.status) for test in (first, second)] == ["fail", "pass"]


def test_two_owners_of_one_chip_get_a_column_each(sample, saved):
    sample["device"] |= {"kind": "hardware", "profile": "", "description": "Apple M2"}
    times = ("2026-12-25T12:00:00Z", "2026-12-25T13:00:00Z", "2026-12-27T12:00:00Z")
    runs = [results.read(saved(sample | {"started": started})) for started in times]
    assert [column.label for column in columns_of(runs)] == [
        "Apple M2 (hardware, 2026-12-27)",
        "Apple M2 (hardware, 2026-12-25, 13:00 UTC)",
        "Apple M2 (hardware, 2026-12-25, 12:00 UTC)",
    ]
    assert [column.label for column in columns_of(runs, from_one_machine=True)] == ["Apple M2 (hardware)"]


def test_diff_counts_new_failures_new_passes_and_removed_tests_apart(sample, sample_path, saved, conformance):
    assert "New failures: 0\nNew passes: 0\nRemoved tests: 0" in conformance("diff", sample_path, sample_path)
    tests = sample["tests"]
    tests[0]["patched"] = {"status": "crash", "message": "[bold]\x1b[2J"}
    tests[2]["patched"] = tests[3]["patched"] = {"status": "pass"}
    tests[7]["patched"] = {"status": "skip"}
    del tests[4:7]
    tests.append({"id": "smoke/new.py::test", "feature": "", "patched": {"status": "pass"}})

    printed = conformance("diff", sample_path, saved(sample), status=1)
    counts = [line for line in printed.splitlines()[2:] if not line.startswith(" ")]
    assert counts == [
        "New failures: 1",
        "New passes: 2",
        "Removed tests: 3",
        "No longer run: 1",
        "Added tests that do not fail: 1",
    ]
    assert "crash: [bold]\ufffd[2J" in printed


def test_junit_is_red_only_for_unexpected_failures(sample, saved, tmp_path):
    sample["tests"][2]["patched"] = {"status": "fail", "message": "<b>&\x00"}
    junit.write([results.read(saved(sample))], tmp_path / "junit.xml")
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    counts = [suite.get(name) for name in ("name", "tests", "failures", "errors", "skipped")]
    assert counts == ["mps (simulated)", "11", "1", "1", "5"]
    assert suite.find("testcase/failure").text == "<b>&\ufffd"
    assert suite.find("testcase/error").get("type") == "crash"
