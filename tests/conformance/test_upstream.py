"""Getting upstream's tests, from an index in a folder."""

import hashlib
import importlib.metadata
import io
import json
import tarfile
import urllib.request

import pytest

from anydevice_conformance import upstream
from anydevice_conformance.errors import ConformanceError

VERSION = importlib.metadata.version("accelerate")


def archive_of(*members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            if link:
                member.type, member.linkname = tarfile.SYMTYPE, link
            archive.addfile(member, io.BytesIO())
    return content.getvalue()


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Serves an archive through urllib's `file:` handler, and gives the index's address."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    opener = urllib.request.urlopen

    def open_folders_too(request, timeout):
        return opener(request.full_url + "index.json" * request.full_url.endswith("/"), timeout=timeout)

    monkeypatch.setattr(urllib.request, "urlopen", open_folders_too)

    def serve(archive, checksum=None):
        name, project = f"accelerate-{VERSION}.tar.gz", tmp_path / "index/accelerate"
        project.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(archive)
        hashes = {"sha256": checksum or hashlib.sha256(archive).hexdigest()}
        (project / "index.json").write_text(
            json.dumps({"files": [{"filename": name, "url": name, "hashes": hashes}]})
        )
        return project.parent.as_uri()

    return serve


def test_only_the_tests_are_unpacked_and_they_are_cached(index, tmp_path):
    folder = upstream.fetch("accelerate", index(archive_of(("a/tests/test_x.py", ""), ("a/setup.py", ""))))
    assert sorted(path.name for path in folder.rglob("*")) == ["test_x.py", "tests"]
    assert upstream.fetch("accelerate", (tmp_path / "gone").as_uri()) == folder


def test_with_no_index_and_no_cache_the_error_says_how_to_name_a_checkout(index, tmp_path):
    with pytest.raises(ConformanceError, match=rf"(?s)--branch v{VERSION} .*--checkout accelerate"):
        upstream.fetch("accelerate", (tmp_path / "gone").as_uri())


def test_a_damaged_download_is_not_cached(index):
    whole = archive_of(("a/tests/test_x.py", ""))
    for damaged in ([whole, "0" * 64], [whole[:40]], [archive_of(("a/setup.py", ""))]):
        with pytest.raises(ConformanceError, match="cannot get the tests"):
            upstream.fetch("accelerate", index(*damaged))


@pytest.mark.parametrize(
    "name", ["a/tests/../../../../../escaped", "{tmp}/escaped", "a/tests/..\\..\\escaped"]
)
def test_an_archive_cannot_unpack_outside_its_folder(name, index, tmp_path):
    archive = archive_of(("a/tests/test_x.py", ""), (name.format(tmp=tmp_path), ""))
    with pytest.raises(ConformanceError, match="outside its folder"):
        upstream.fetch("accelerate", index(archive))
    assert [*tmp_path.rglob("*escaped"), *tmp_path.rglob("test_x.py")] == []


def test_a_link_in_an_archive_leads_nowhere(index, tmp_path):
    archive = archive_of(("a/tests/link", str(tmp_path)), ("a/tests/link/file", ""))
    folder = upstream.fetch("accelerate", index(archive))
    assert not (folder / "tests/link").is_symlink()
    assert not (tmp_path / "file").exists()
