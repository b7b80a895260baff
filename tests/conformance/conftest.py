import json
from pathlib import Path

import pytest

from hf_anydevice import cli


@pytest.fixture
def sample_path():
    return Path(__file__).with_name("result-v1.json")


@pytest.fixture
def sample(sample_path):
    return json.loads(sample_path.read_text())


@pytest.fixture
def saved(tmp_path):
    def save(content, name="result.json"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    return save


@pytest.fixture
def conformance(capsys):
    """`hf-anydevice conformance ARGUMENTS`, which must exit with `status`. Gives all that it printed."""

    def call(*arguments, status=0):
        found = cli.main(["conformance", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return call
