"""`conformance add`, which takes received files into the repository's results."""

import json

import pytest

MAC = {"backend": "mps", "torch_type": "mps", "description": "Apple M2 Max", "kind": "hardware"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results"


def held(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_hardware_is_kept_apart_and_the_page_is_built_from_all(conformance, folder, sample, saved, tmp_path):
    received = sample | {"device": MAC, "a later field": 1}
    same_second = received | {"started": "2026-12-25T13:00:00.5+01:00"}
    paths = [
        saved(json.dumps(received).encode("utf-16"), "mine (1).txt"),
        saved(same_second),
        saved(sample, "a"),
    ]
    conformance("add", *paths, "--into", folder)
    assert held(folder) == [
        "hardware/mps-apple-m2-max-20261225-120000-2.json",
        "hardware/mps-apple-m2-max-20261225-120000.json",
        "simulated/mps-apple-gpu-simulated-20261225-120000.json",
    ]
    assert json.loads((folder / held(folder)[1]).read_text()) == received
    conformance("report", folder, "--out", tmp_path / "site")
    assert (tmp_path / "site/index.html").read_text().count('<article class="card">') == 3


def test_a_duplicate_is_refused_by_both_names(conformance, folder, sample, sample_path, saved):
    again = saved(sample, "again.json")
    printed = conformance("add", sample_path, again, "--into", folder, status=2)
    assert f"{again} is a duplicate: {sample_path} holds" in printed
    assert held(folder) == []
    conformance("add", sample_path, "--into", folder)
    assert held(folder)[0] in conformance("add", again, "--into", folder, status=2)


def test_a_stopped_run_gives_way_to_its_continuation_only(conformance, folder, sample, sample_path, saved):
    stopped = saved(sample | {"finished": False, "tests": sample["tests"][:2]})
    for path in (stopped, sample_path):
        conformance("add", path, "--into", folder)
    assert "duplicate" in conformance("add", stopped, "--into", folder, status=2)
    assert [json.loads((folder / name).read_text()) for name in held(folder)] == [sample]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"device": MAC | {"profile": "mps"}}, "its device is simulated"),
        ({"device": MAC | {"description": "Apple M3 (simulated)"}}, "its device is simulated"),
        ({"tests": [{"id": "fixes/a.py::b", "feature": ""}]}, "holds no outcome"),
    ],
)
def test_a_file_that_would_mislead_is_refused_by_name(change, words, conformance, folder, sample, saved):
    printed = conformance("add", saved(sample | change, "theirs.json"), "--into", folder, status=2)
    assert "theirs.json" in printed
    assert words in printed
    assert held(folder) == []


def test_a_device_cannot_name_a_place_outside_the_folder(conformance, folder, sample, saved):
    conformance("add", saved(sample | {"device": MAC | {"backend": "../../up"}}), "--into", folder)
    assert held(folder) == ["hardware/up-apple-m2-max-20261225-120000.json"]


def test_a_missing_folder_is_named(conformance, sample_path, tmp_path):
    assert "no folder" in conformance("add", sample_path, "--into", tmp_path / "nowhere", status=2)
