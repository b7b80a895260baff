"""The dashboard, opened from disk in Chromium."""

import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

MENDED = "smoke/test_a.py::test_is_mended"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, conformance, saved, tmp_path):
    context = browser.new_context()
    problems = []
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))

    def open_page(*runs):
        paths = [saved(run, f"{number}.json") for number, run in enumerate(runs)]
        conformance("report", *paths, "--out", tmp_path)
        page = context.new_page()
        page.goto((tmp_path / "index.html").as_uri())
        return page

    yield open_page
    context.close()
    assert problems == []


def on_other_devices(sample):
    kinds = {"vulkan": "software renderer", "rocm": "hardware"}
    devices = [
        {"backend": name, "torch_type": name, "description": "", "kind": kinds[name]} for name in kinds
    ]
    return [sample | {"device": device, "tests": sample["tests"][:1]} for device in devices]


def with_many_tests(sample):
    tests = [sample["tests"][0] | {"id": f"smoke/many.py::test_{number}"} for number in range(350)]
    return sample | {"tests": tests + sample["tests"]}


def test_every_column_says_what_its_device_is_and_counts_stock_beside_patched(show, sample):
    page = show(sample, *on_other_devices(sample))
    kinds = ["simulated", "hardware", "real runtime, software renderer"]
    expect(page.locator("thead .kind")).to_have_text(kinds)
    expect(page.locator(".card .kind")).to_have_text(kinds)
    expect(page.locator("tr.feature", has_text="training").locator("td")).to_have_text(
        ["1/3", "2/3", *["1/1"] * 4]
    )
    expect(
        page.get_by_role("img", name="patched: 3 pass 2 fail 1 error 1 crash 1 timeout 1 skip")
    ).to_be_visible()


def test_a_test_shows_its_message_its_fix_and_its_command_and_can_be_linked_to(show, sample):
    page = show(with_many_tests(sample))
    page.get_by_role("link", name="training").click()
    page.get_by_role("button", name="Show more (253 left)").click()
    page.get_by_role("button", name="Show more (53 left)").click()
    page.get_by_role("link", name="test_is_mended").click()
    linked = page.context.new_page()
    linked.goto(page.url)
    for view in (page, linked):
        detail = view.get_by_role("dialog")
        for text in ("mps (simulated): mended", "the gradients changed", "Mended by checkpoint-rng"):
            expect(detail).to_contain_text(text)
        expect(detail.locator(".command")).to_have_text(
            f"hf-anydevice conformance run --simulate mps --test '{MENDED}'"
        )
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_search_and_filters_narrow_the_table_and_survive_a_reload(show, sample):
    page = show(sample)
    names = page.locator("tr.test a")
    for words in (" IS_MENDED ", "gradients changed", "checkpoint-rng training"):
        page.get_by_label("Search").fill(words)
        expect(names).to_have_text(["test_is_mended"])
    page.get_by_label("Search").fill("(.*")
    expect(page.get_by_role("status")).to_have_text("No test matches.")
    page.get_by_role("link", name="Unexpected failures: 2").click()
    expect(names).to_have_text(["test_fails_everywhere", "B::test_is_broken"])
    page.get_by_label("Suite").select_option("accelerate")
    page.reload()
    expect(names).to_have_text(["B::test_is_broken"])


def test_the_keyboard_alone_reaches_a_test_and_comes_back(show, sample):
    page = show(with_many_tests(sample))
    page.keyboard.press("/")
    page.keyboard.type("test")
    for key in ("ArrowDown", "Enter", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="smoke/many.py::test_1")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="test_1", exact=True)).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("test")


def test_markup_stays_text_and_the_command_stays_one_command(show, sample):
    markup = "</script><!--<script><img src=x onerror=\"document.title='run'\"> $(id) {{ 7*7 }}"
    test = sample["tests"][1]
    test.update(id=f"smoke/a.py::{markup}", feature=markup, mended_by=[markup], known={"reason": markup})
    test["stock"]["message"] = markup
    sample["device"].update(description=markup, profile=markup, chosen=markup)
    sample["environment"]["packages"] |= {"transformers": markup, markup: markup}
    page = show(sample | {"notes": [markup], "tests": [test]})
    page.locator("tr.test a").click()
    expect(page.get_by_role("dialog").locator("pre").first).to_have_text(markup)
    assert (page.title(), page.locator("img").count()) == ("hf-anydevice conformance", 0)
    words = shlex.split(page.locator(".command").text_content())
    assert (words[0], words[-3:]) == (f"HF_ANYDEVICE_DEVICE={markup}", [markup, "--test", test["id"]])


def test_it_fits_a_phone_in_light_and_dark(show, sample):
    page = show(sample, *on_other_devices(sample))
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="test_is_mended").click()
    assert page.get_by_role("dialog").evaluate("node => node.scrollWidth") <= 360
    for scheme, ground in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", ground)
