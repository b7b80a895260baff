import functools
import json
import shutil
from pathlib import Path

import pytest

from conformance import small_checkout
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
def checkout(tmp_path):
    return functools.partial(small_checkout.write, tmp_path)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # installed only on Linux

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a page from disk. It may raise no error and ask nothing of the network."""
    context = browser.new_context()
    context.set_default_timeout(20_000)
    problems = []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))

    def open_page(folder, on_phone=False):
        page = context.new_page()
        page.set_viewport_size({"width": 390, "height": 720} if on_phone else {"width": 1280, "height": 800})
        page.goto((folder / "index.html").as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


@pytest.fixture
def conformance(capsys):
    """`hf-anydevice conformance ARGUMENTS`, which must exit with `status`. Gives all that it printed."""

    def call(*arguments, status=0):
        found = cli.main(["conformance", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return call
