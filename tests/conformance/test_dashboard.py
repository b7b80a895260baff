"""The dashboard, opened from disk in Chromium."""

import io
import itertools
import re
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from rich.console import Console

from anydevice_conformance import printing, results

MENDED = "smoke/test_a.py::test_is_mended"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(params=[1280, 390], ids=["desktop", "phone"])
def show(browser, conformance, saved, tmp_path, request):
    context = browser.new_context(viewport={"width": request.param, "height": 800})
    context.set_default_timeout(20_000)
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


def test_every_column_says_what_its_device_is_and_whether_it_is_hardware(show, sample):
    page = show(sample, *on_other_devices(sample))
    expect(page.locator(".card .kind")).to_have_text(
        ["simulated", "hardware", "real runtime, software renderer"]
    )
    for device, kind, seen in (
        ("rocm", "hardware", ". Seen on real"),
        ("mps", "simulated", "Not seen on real"),
    ):
        page.get_by_label("Device").select_option(device)
        expect(page.locator("thead .kind")).to_have_text([kind])
        expect(page.get_by_role("status")).to_contain_text(seen)
    expect(page.locator("tr.feature", has_text="training").locator("td")).to_have_text(["2/3", "1/3", "2/3"])


def test_each_total_adds_up_from_the_file_to_the_terminal_and_the_page(show, sample, saved):
    statuses = [str(status) for status in results.Status]
    sample["tests"] += [
        {"id": f"fixes/a.py::{'-'.join(three)}", "feature": "all"}
        | {mode: {"status": status} for mode, status in zip(results.MODES, three, strict=True)}
        for three in itertools.product(statuses, repeat=3)
    ]
    terminal = Console(file=io.StringIO(), width=200)
    printing.show_result(results.read(saved(sample)), terminal)
    printed = terminal.file.getvalue().partition("\nTests that")[2].split("\nTests that")
    page = show(sample)
    on_page = page.locator(".total").all()
    sizes = []
    for text, total in zip(printed, on_page, strict=True):
        sizes.append(size := int(re.search(r": (\d+)", text)[1]))
        expect(total.locator("h4")).to_contain_text(f": {size}")
        rows = [row.split() for row in re.findall(r"^(?:stock|patched) +([\d ]+)$", text, re.MULTILINE)]
        assert [figure for row in rows for figure in row] == total.locator(
            "th[scope=row] ~ td"
        ).all_text_contents()
        assert all(sum(map(int, row[:4])) == size for row in rows)
        reasons = sum(map(int, total.locator("li a").all_text_contents()))
        assert reasons == sum(size - int(row[0]) for row in rows)
        total.locator("h4 a").click()
        expect(page.get_by_role("status")).to_contain_text(f": {size} tests")
    assert sum(sizes) == len(sample["tests"])
    on_cpu = [test for test in sample["tests"] if test.get("cpu", {}).get("status") == "pass"]
    passed = sum(test["patched"]["status"] == "pass" for test in on_cpu if "patched" in test)
    assert (sizes[0], re.search(r"^patched +(\d+)", printed[0], re.MULTILINE)[1]) == (
        len(on_cpu),
        str(passed),
    )


def test_regressions_crashes_timeouts_and_an_interrupted_run_are_shown(show, sample):
    page = show(sample | {"finished": False})
    expect(page.locator(".card")).to_contain_text("The latest run was interrupted.")
    page.get_by_label("Show").select_option("failing")
    patched = page.locator("tr.test td:last-child")
    assert sorted(patched.all_text_contents()) == ["crash", "error", "fail", "fail", "timeout"]
    page.locator("tr.test", has_text="test_is_broken").locator("td").last.click()
    expect(page.get_by_role("dialog")).to_contain_text("broken by a fix")
    page.mouse.click(2, 2)
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_reason_leads_to_its_tests(show, sample):
    page = show(sample)
    page.locator(".total").first.locator("summary", has_text="excused, patched").click()
    link = page.locator("details[open] li a").first
    count = int(link.text_content())
    link.click()
    expect(page.locator("tr.test")).to_have_count(count)
    page.goto(page.url.partition("#")[0] + "#q=known+failure")
    assert page.locator("tr.test").count()


def test_back_undoes_one_step_at_a_time(show, sample):
    page = show(sample)
    names = page.locator("tr.test a")
    everything = names.count()
    page.get_by_label("Search").press_sequentially("test_is")
    page.get_by_label("Suite").select_option("smoke")
    for _ in range(4):
        page.get_by_role("link", name="test_is_mended").click()
        page.keyboard.press("Escape")
        expect(page).not_to_have_url(re.compile("test="))
    page.get_by_role("link", name="test_is_mended").click()
    page.go_back()
    expect(page.get_by_role("link", name="test_is_mended")).to_be_focused()
    page.keyboard.press("ArrowUp")
    expect(page.get_by_role("link", name="test_is_mended")).not_to_be_focused()
    page.go_back()
    expect(page.get_by_label("Suite")).to_have_value("")
    expect(page.get_by_label("Search")).to_have_value("test_is")
    page.go_back()
    expect(names).to_have_count(everything)


def test_a_visitors_words_choose_the_device_and_find_the_feature(show, sample):
    resumes = sample["tests"][1] | {
        "id": "fixes/a.py::test_resume",
        "feature": "rng",
        "mended_by": ["trainer-resume-rng"],
    }
    names_a_mac = sample["tests"][1] | {"stock": {"status": "fail", "message": "as on a Mac"}}
    mlu = sample["device"] | {"backend": "mlu", "profile": "mlu"}
    page = show(
        sample | {"tests": [*sample["tests"], resumes]}, sample | {"device": mlu, "tests": [names_a_mac]}
    )
    page.get_by_label("Search").fill("resuming training on my Mac")
    expect(page.locator("tr.test a")).to_have_text(["test_resume"])
    expect(page.get_by_role("status")).to_have_text(re.compile(r"^Apple mps.*Stock: 0 pass, 1 fail[^:]*$"))
    page.get_by_label("Search").fill("mlu")
    page.get_by_label("Show").select_option("mended")
    expect(page.get_by_role("status")).to_have_text(
        re.compile(r"^Cambricon mlu \(simulated\), torch [\d.]+: 1 tests")
    )


def test_the_release_of_torch_can_be_chosen(show, sample):
    packages = sample["environment"]["packages"] | {"torch": "2.4.1"}
    page = show(sample, sample | {"environment": sample["environment"] | {"packages": packages}})
    page.get_by_label("torch").select_option("2.4")
    expect(page.locator("thead small")).to_have_text([re.compile("torch 2.4.1")])


def test_a_link_keeps_every_open_feature_and_says_when_its_test_is_gone(show, sample):
    page = show(with_many_tests(sample))
    for place in (0, 1):
        page.locator("tr.feature a").nth(place).click()
    page.locator("tr.test a").first.click()
    page.reload()
    page.get_by_role("button", name="Close").click()
    expect(page).not_to_have_url(re.compile("test="))
    page.reload()
    expect(page.locator("[aria-expanded=true]")).to_have_count(2)
    page.goto(f"{page.url}&test=gone")
    expect(page.get_by_role("status")).to_contain_text("These results have no test gone.")


def test_a_dialog_opens_at_its_top(show, sample):
    for test in sample["tests"]:
        test["stock"] = {"status": "fail", "message": "a line\n" * 90}
    page = show(*(sample | {"device": sample["device"] | {"profile": f"mps,n={n}"}} for n in range(4)))
    page.locator("tr.test a").first.click()
    page.locator("#detail-body").evaluate("node => node.scrollTop = 900")
    page.get_by_role("button", name="Close").click()
    expect(page).not_to_have_url(re.compile("test="))
    page.locator("tr.test a").nth(1).click()
    expect(page.get_by_role("dialog").locator("h3").first).to_be_in_viewport()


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
        for text in (
            "mps (simulated): mended",
            "the gradients changed",
            "Mended by checkpoint-rng. Without it: ",
        ):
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
    expect(page.locator("thead .kind")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator(".scroller").evaluate("node => node.scrollWidth <= node.clientWidth")
    page.get_by_role("link", name="test_is_mended").click()
    assert page.get_by_role("dialog").evaluate("node => node.scrollWidth") <= 360
    for scheme, ground in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(13, 17, 23)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", ground)
