"""The dashboard's totals, links and keys, in Chromium."""

import io
import itertools
import re
import shlex

import pytest
from playwright.sync_api import expect
from rich.console import Console

from anydevice_conformance import printing, results

MENDED = "smoke/test_a.py::test_is_mended"
WORDS = ["passed", "mended", "failed", "excused", "not run"]


@pytest.fixture
def show(visit, conformance, saved, tmp_path):
    def open_page(*runs, on_phone=False):
        paths = [saved(run, f"{number}.json") for number, run in enumerate(runs)]
        conformance("report", *paths, "--out", tmp_path)
        return visit(tmp_path, on_phone)

    return open_page


def on_other_devices(sample):
    kinds = {"vulkan": "software renderer", "acme": "hardware"}
    devices = [
        {"backend": name, "torch_type": name, "description": "", "kind": kinds[name]} for name in kinds
    ]
    return [sample | {"device": device, "tests": sample["tests"][:1]} for device in devices]


def with_many_tests(sample):
    tests = [sample["tests"][0] | {"id": f"smoke/many.py::test_{number}"} for number in range(350)]
    return sample | {"tests": tests + sample["tests"]}


def test_a_file_of_version_1_opens_whole(show, sample):
    page = show(sample)
    expect(page.locator("header")).to_contain_text("No result here is from real hardware.")
    expect(page.locator(".sentence")).to_contain_text(
        "11 tests: 3 passed, 1 mended, 3 failed, 3 excused, 1 not run."
    )
    expect(page.locator("tr.test")).to_have_count(11)
    expect(page.locator(".card")).to_contain_text(sample["notes"][0])


def test_every_column_says_what_its_device_is_and_whether_it_is_hardware(show, sample):
    page = show(sample, *on_other_devices(sample))
    for place in (".card", "thead", ".sentence"):
        expect(page.locator(f"{place} .kind")).to_have_text(
            ["hardware", "real runtime, software renderer", "simulated"]
        )
    page.get_by_label("Search").fill("training on acme")
    expect(page.locator("thead .kind")).to_have_text(["hardware"])


def test_each_total_adds_up_from_the_file_to_the_terminal_and_the_page(show, sample, saved):
    statuses = [str(status) for status in results.Status]
    sample["tests"] += [
        {"id": f"fixes/a.py::{'-'.join(three)}", "feature": "all"}
        | {mode: {"status": status} for mode, status in zip(results.MODES, three, strict=True)}
        for three in itertools.product(statuses, repeat=3)
    ]
    terminal = Console(file=io.StringIO(), width=200)
    printing.show_result(results.read(saved(sample)), terminal)
    assert re.search(" +".join(["tests", *WORDS]), terminal.file.getvalue())
    printed = re.findall(r"^(Tests that \D+?|All tests) +([\d ]+)$", terminal.file.getvalue(), re.MULTILINE)
    rows = {title: list(map(int, figures.split())) for title, figures in printed}
    *groups, whole = rows.values()
    assert [sum(column) for column in zip(*groups, strict=True)] == whole
    # Beside the sample's own: of 7 statuses, 1 passes, 4 fail, 1 skips and 1 did not run.
    assert whole == [len(sample["tests"]), 3 + 7 * 3, 1 + 7 * 4, 3 + 49 * 4, 3 + 49, 1 + 49]

    page = show(sample)
    for place, (title, (size, *figures)) in enumerate(rows.items(), 1):
        assert sum(figures) == size
        on_card = page.locator(f".card th[scope=row] ~ td:nth-of-type({place})").all_text_contents()
        assert list(map(int, on_card)) == [*figures, size]
        page.locator(".card").get_by_role("link", name=title).click()
        words = ", ".join(f"{count} {word}" for count, word in zip(figures, WORDS, strict=True) if count)
        expect(page.locator(".sentence")).to_contain_text(f"{size} tests: {words}.")
    assert sum(map(int, page.locator(".reasons a").all_text_contents())) == whole[0] - whole[1]


def test_regressions_and_an_interrupted_run_are_shown(show, sample):
    page = show(sample | {"finished": False, "errata": {"one": "absent", "two": "worked round"}})
    for words in ("This run was stopped early.", "Errata on this device: 1 of 2", "two: worked round"):
        expect(page.locator(".card")).to_contain_text(words)
    page.get_by_role("link", name="Unexpected failures: 2").click()
    expect(page.locator("tr.test a")).to_have_text(["test_fails_everywhere", "B::test_is_broken"])
    page.locator("tr.test", has_text="test_is_broken").locator("td").click()
    for words in ("broken by a fix", "patched: crash", "signal 11"):
        expect(page.get_by_role("dialog")).to_contain_text(words)
    page.mouse.click(2, 2)
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_the_kernels_trials_are_shown_and_their_speed_only_for_hardware(show, sample):
    decoders = [
        {"weights": "q4_0", "tokens_per_second": 41.25, "share_of_bandwidth": 0.6, "rung": "metal"},
        {"weights": "float16", "limit": "out of memory"},
    ]
    sample |= {
        "kernels": {"q4_0": {"rung": "metal", "verdicts": {"metal": "faster"}}},
        "decoding": {"model": "A small decoder", "bandwidth": 1e11, "decoders": decoders},
        "tests": [],
    }
    page = show(sample, on_other_devices(sample)[1])
    expect(page.get_by_role("status")).to_contain_text("These results hold no test.")
    real, simulated = (" ".join(text.split()) for text in page.locator(".card").all_text_contents())
    assert "q4_0: 41.2 tokens a second, 60% of the memory's bandwidth (metal) float16: out of memory" in real
    assert "q4_0 uses metal; metal: faster" in simulated
    assert "tokens a second" not in simulated


def test_a_reason_leads_to_its_tests(show, sample):
    page = show(sample)
    page.get_by_text("Why excused").click()
    page.locator("li", has_text="needs two cards").get_by_role("link", name="1").click()
    expect(page.locator("tr.test a")).to_have_text(["B::test_two_cards"])


def test_back_undoes_one_step_at_a_time(show, sample):
    page = show(with_many_tests(sample))
    names = page.locator("tr.test a")
    page.get_by_label("Search").press_sequentially("train")
    page.get_by_label("Show").select_option("passed")
    page.get_by_role("link", name="By suite").click()
    page.get_by_role("link", name="smoke: training").click()
    page.get_by_role("link", name="Show more (291 left)").click()
    expect(page.get_by_role("link", name="test_60", exact=True)).to_be_focused()
    for _ in range(2):
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(re.compile("test="))
    for count in (240, 60, 0):
        expect(names).to_have_count(count)
        page.go_back()
    expect(page.get_by_role("link", name="By task")).to_have_attribute("aria-current", "true")
    page.go_back()
    expect(page.get_by_label("Show")).to_have_value("")
    expect(page.get_by_label("Search")).to_have_value("train")
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("")


def test_a_link_keeps_the_view_and_says_when_its_test_or_its_run_is_gone(show, sample):
    page = show(with_many_tests(sample))
    for place in (0, 1):
        page.locator("tr.group a").nth(place).click()
    page.get_by_role("link", name="test_is_mended").click()
    linked = page.context.new_page()
    linked.goto(page.url)
    detail = linked.get_by_role("dialog")
    for text in ("(simulated): mended", "the gradients changed", "Mended by checkpoint-rng. Without it: "):
        expect(detail).to_contain_text(text)
    expect(detail.locator(".command")).to_have_text(
        f"hf-anydevice conformance run --simulate mps --test '{MENDED}'"
    )
    linked.get_by_role("button", name="Close").click()
    expect(linked).not_to_have_url(re.compile("test="))
    expect(linked.locator("[aria-expanded=true]")).to_have_count(2)
    linked.goto(f"{linked.url}&test=gone&device=gone")
    for words in ("These results have no test gone.", "names a run that is not on this page"):
        expect(linked.get_by_role("status")).to_contain_text(words)
    expect(linked.locator(".sentence")).to_have_count(0)


def test_the_keyboard_alone_reaches_a_test_and_comes_back(show, sample):
    page = show(with_many_tests(sample))
    page.keyboard.press("/")
    page.keyboard.type("many.py")
    for key in ("ArrowDown", "Enter", "ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog", name="smoke/many.py::test_1")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="test_1", exact=True)).to_be_focused()
    expect(page.get_by_label("Search")).to_have_value("many.py")


def test_markup_stays_text_and_the_command_stays_one_command(show, sample):
    markup = "</script><!--<script><img src=x onerror=\"document.title='run'\"> $(id) {{ 7*7 }}"
    test = sample["tests"][1]
    test.update(id=f"smoke/a.py::{markup}", feature=markup, mended_by=[markup], known={"reason": markup})
    test["stock"]["message"] = markup
    sample["device"].update(description=markup, profile=markup, chosen=markup)
    sample["environment"]["packages"] |= {"transformers": markup, markup: markup}
    page = show(sample | {"notes": [markup], "errata": {markup: markup}, "tests": [test]})
    page.get_by_label("Search").fill(markup)
    page.locator("tr.test a").click()
    expect(page.get_by_role("dialog").locator("pre").first).to_have_text(markup)
    assert (page.title(), page.locator("img").count()) == ("hf-anydevice conformance", 0)
    words = shlex.split(page.locator(".command").text_content())
    assert (words[0], words[-3:]) == (f"HF_ANYDEVICE_DEVICE={markup}", [markup, "--test", test["id"]])


def test_it_fits_a_phone_in_light_and_dark(show, sample):
    page = show(sample, *on_other_devices(sample))
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator("thead .kind")).to_have_count(1)
    page.get_by_label("Device").select_option(index=3)
    page.get_by_label("Compare with").select_option(index=2)
    expect(page.locator("thead .kind")).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="test_is_mended").click()
    assert page.get_by_role("dialog").evaluate("node => node.scrollWidth") <= 360
    for scheme, ground in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", ground)
