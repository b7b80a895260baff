"""What a visitor asks of the dashboard, and what they are told."""

import collections
import re

import pytest
from playwright.sync_api import expect

from conformance import made_up_site as made_up
from conformance.made_up_site import EIGHT_BIT, FOUR_BIT, OFFLOADED, RESTORES, RESUMES, UPSTREAM_RESUMES

RESUME_TESTS = {RESUMES, RESTORES, FOUR_BIT, EIGHT_BIT, UPSTREAM_RESUMES}
M1, M4, SIMULATED = "Apple M1", "Apple M4 Max", "Apple M3"
INSTINCT, RADEON = "AMD Instinct MI300X", "AMD Radeon RX 7900 XTX"
MACS = [M1, M4, SIMULATED, SIMULATED]
EVERY_RUN = [INSTINCT, RADEON, *MACS]
# One call, since each costs a round trip to the browser.
ASK = """question => {
    const box = document.querySelector("[name=q]");
    if (question !== null) {
        box.value = question;
        box.dispatchEvent(new Event("input", {bubbles: true}));
    }
    const all = (selector, root = document) => [...root.querySelectorAll(selector)];
    const texts = (selector, root) => all(selector, root).map(node => node.textContent);
    return {
        text: document.querySelector("[role=status]").textContent,
        runs: texts(".sentence a"),
        sentences: texts(".sentence"),
        tones: all("[role=status] :is(.good, .bad, .unknown)").map(node => [...node.classList].at(-1)),
        tests: Object.fromEntries(all("tr.test").map(row => [texts("a", row)[0], texts("td", row)])),
        groups: Object.fromEntries(all("tr.group").map(row => [texts("th", row)[0], texts("td", row)])),
    };
}"""
Answer = collections.namedtuple("Answer", "text runs sentences tones tests groups")


def ask(page, question=None):
    return Answer(**page.evaluate(ASK, question))


def counts_in(text):
    found = re.findall(r"(\d+) (passed|mended|failed|excused|not run)", text)
    return collections.Counter({word: int(count) for count, word in found})


def choose(page, words, field="Device"):
    select = page.get_by_label(field)
    [label] = [label for label in select.locator("option").all_text_contents() if words in label]
    select.select_option(label=label)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return made_up.build(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    return made_up.build(tmp_path_factory.mktemp("site"), "old")


def test_the_page_opens_on_tasks_and_models_with_hardware_first(visit, site):
    page = visit(site)
    assert ask(page).runs == EVERY_RUN
    choose(page, "M4")
    assert list(ask(page).groups.items())[:5] == [
        ("Train 3 tests", ["2 passed, 1 mended"]),
        ("Resume a run 5 tests", ["1 passed, 2 mended, 2 failed"]),
        ("Generate text 3 tests", ["2 passed, 1 mended"]),
        ("Quantized formats 1 test", ["1 passed"]),
        ("Errata (faults of kernels) 1 test", ["1 passed"]),
    ]
    page.get_by_role("link", name="By model").click()
    assert ask(page).groups["llama 3 tests"] == ["3 passed"]


def test_a_question_finds_the_tests_of_its_task_whether_they_pass_or_fail(visit, site):
    page = visit(site)
    for question, tests in {
        "can I resume training on my mac": RESUME_TESTS,
        "4-bit training mac": {FOUR_BIT},
        "Is it safe to continue fine-tuning from a checkpoint on a MacBook?": RESUME_TESTS,
        "RESUMED  runs, Apple Silicon": RESUME_TESTS,
        "finetuned in 4 bits (macOS)": {FOUR_BIT},
        "resumign trainng macbok": RESUME_TESTS,
        "does QLoRA work with metal?": {FOUR_BIT, EIGHT_BIT},
    }.items():
        answer = ask(page, question)
        assert set(answer.tests) == tests, question
        assert list(zip(answer.runs, answer.tones, strict=True)) == [
            (run, "bad" if run == M4 else "good") for run in MACS
        ], question


def test_a_question_gets_an_answer_or_the_reason_for_none(visit, site):
    page = visit(site)
    for question in ("resume on mac?", "resume training M2 Max", "fine-tuning mac", "resume amd"):
        assert RESUMES in ask(page, question).tests, question
    for question, reason in {
        "resume cambricon": "There is no result for Cambricon",
        "training on an RTX 4090": "There is no result for NVIDIA",
        "deepspeed training": "No test mentions “deepspeed”",
        "lama": "Did you mean llama?",
        "constructor 训练": "No test mentions “constructor” or “训练”",
        "resume whisper": "No test covers Resume a run and the model whisper together",
        "float64": "No test covers float64",
        "whisper on a 7900xtx": f"Not known: {RADEON} (hardware) included no test of this",
    }.items():
        answer = ask(page, question)
        assert reason in answer.text, question
        assert (answer.sentences, answer.tests) == ([], {}), question
    ask(page, "lama")
    page.get_by_role("link", name="llama", exact=True).click()
    assert len(ask(page).tests) == 3


def test_a_device_is_known_by_its_nicknames_its_chip_and_its_releases(visit, site):
    page = visit(site)
    for words, runs in {
        "MacBook Pro M4": [M4],
        "m1 vs m4 max": [M1, M4],
        "radeon": [INSTINCT, RADEON],
        "MI300": [INSTINCT],
        "rx 7900 xtx": [RADEON],
        "real mac": [M1, M4],
        "macOS 14": [M1],
        "transformers==4.57": [SIMULATED],
    }.items():
        answer = ask(page, f"resume {words}")
        assert (answer.runs, len(answer.tones)) == (runs, len(runs)), words
    assert ask(page, "resume M4 Pro").runs == [M4]


def test_a_model_is_found_by_the_names_that_people_use(visit, site):
    page = visit(site)
    for words, models in {
        "Qwen": ["qwen2", "qwen3"],
        "gemma 3": ["gemma3"],
        "GPT-2": ["gpt2"],
        "t5": ["t5"],
        "llava": ["llava"],
        "meta-llama/Llama-3.1-8B-Instruct": ["llama"],
    }.items():
        found = [name for name in ask(page, words).tests if "matches_the_cpu" in name]
        assert found == [f"test_matches_the_cpu[{model}]" for model in models], words


def test_chance_matches_and_other_devices_results_are_never_a_verdict(visit, site):
    page = visit(site)
    for question, caution in {
        "script that counts": "not a verdict",
        "generators": "not a verdict",
        "checkpoint-rng": "not a verdict",
        "the weights differ": "not a verdict",
        "generate on an M2 Max": "There is no result for “M2 MAX”",
        "generate on an M1 Ultra": "There is no result for “M1 ULTRA”",
        "generate with torch 2.1": "There is no result for “torch 2.1”",
        "gemma 9": "None is of “9”",
    }.items():
        answer = ask(page, question)
        assert answer.tests, question
        assert answer.tones == [], question
        assert caution in answer.text, question
        assert page.locator(".bar").count() == 0, question


def test_only_a_test_that_ran_on_hardware_was_seen_there(visit, site):
    page = visit(site)
    for chip in ("m1", "7900"):  # the one skipped it, and the other never reached it
        assert "Seen on real hardware" not in ask(page, f"{OFFLOADED} {chip}").text
    seen = ["Seen on real hardware" in sentence for sentence in ask(page, OFFLOADED).sentences]
    assert seen == [True, False, False, True, False, False]
    assert "Only 2 of them ran on real hardware" in ask(page, "generate m1").text


def test_a_stopped_run_gives_no_all_clear(visit, site):
    page = visit(site)
    answer = ask(page, "resume 7900")
    assert (answer.tests[RESUMES], answer.tones) == (["not run"], ["unknown"])
    assert "1 that passed did not run without hf-anydevice" in answer.text
    answer = ask(page, "4-bit 7900")
    assert (answer.tests, answer.tones) == ({FOUR_BIT: ["mended"]}, ["unknown"])
    assert "stopped early" in answer.text
    assert ask(page, "7900").groups["Errata (faults of kernels)"] == ["no test"]


def test_a_cards_link_leads_to_the_cards_counts(visit, old_release):
    page = visit(old_release)
    page.get_by_role("link", name="Tests that need a device").click()
    answer = ask(page)
    assert "1 fail" in answer.text
    assert counts_in(answer.text) == {"passed": 1, "failed": 1, "excused": 1}
    column = page.locator(".card tr td:nth-of-type(2)").all_text_contents()
    assert column == ["1", "0", "1", "1", "0", "3"]


def test_show_finds_every_test_that_is_called_a_known_failure(visit, old_release):
    page = visit(old_release)
    page.get_by_label("Show").select_option("known failure")
    assert set(ask(page).tests) == {made_up.REINSTANTIATED, made_up.DISPATCHED}
    page.get_by_role("link", name=made_up.REINSTANTIATED).click()
    expect(page.get_by_role("dialog")).to_contain_text("Listed as a known failure")


def test_each_run_has_its_own_name_and_any_two_can_be_compared(visit, site):
    page = visit(site)
    assert page.get_by_label("Device").locator("option").all_text_contents() == [
        "all",
        *(f"{title} (hardware)" for title in (INSTINCT, RADEON, M1, M4)),
        "Apple M3 (simulated, transformers 5.27.1)",
        "Apple M3 (simulated, transformers 4.57.6)",
    ]
    choose(page, "5.27.1")
    choose(page, "4.57.6", "Compare with")
    page.get_by_label("Show").select_option("differences")
    expect(page.locator("thead small")).to_have_text(["transformers 5.27.1", "transformers 4.57.6"])
    assert ask(page).tests == {
        made_up.DISPATCHED: ["passed", "failed"],
        made_up.REINSTANTIATED: ["passed", "excused"],
    }


def test_a_phone_shows_the_mac_that_was_asked_about(visit, site):
    page = visit(site, on_phone=True)
    assert ask(page, "trainer resumes M4").tests[RESUMES][-1].startswith("fail")
    assert f"{M4} (hardware) 2 failed" in ask(page, "resume mac").text
    choose(page, "M1")
    answer = ask(page, "resume M4")
    assert (answer.tests, answer.tones) == ({}, [])
    assert "but the chosen device is Apple M1" in answer.text


@pytest.mark.parametrize("on_phone", [False, True], ids=["desktop", "phone"])
def test_a_sentence_counts_the_rows_under_it(visit, site, on_phone):
    page = visit(site, on_phone)
    for question, show in (("mac", "mended"), ("resume a run mac", ""), ("", "mended"), ("train", "passed")):
        page.get_by_label("Show").select_option(show)
        answer = ask(page, question)
        if on_phone or "mac" in question:  # every run that is shown then has every row
            assert set(re.findall(r"(\d+) tests?[.:]", answer.text)) == {str(len(answer.tests))}
        assert answer.sentences
        for place, sentence in enumerate(answer.sentences):
            rows = collections.Counter(row[place] for row in answer.tests.values() if row[place] != "no test")
            groups = sum((counts_in(row[place]) for row in answer.groups.values()), collections.Counter())
            assert counts_in(sentence) == rows == groups


def test_a_phone_keeps_the_devices_name_in_view(visit, site):
    page = visit(site, on_phone=True)
    page.get_by_label("Search").fill("architectures")
    page.locator("tr.test").nth(8).evaluate("row => row.scrollIntoView()")
    expect(page.locator("tr.test").last).to_be_in_viewport()
    expect(page.locator("thead .kind")).to_be_in_viewport(ratio=1)
    expect(page.locator("thead")).to_contain_text(INSTINCT)


def test_keys_scroll_the_open_dialog_and_not_the_page(visit, site):
    page = visit(site)
    page.get_by_label("Search").fill("trainer resumes")
    page.get_by_role("link", name=RESUMES).press("Enter")
    before = page.evaluate("scrollY")
    last = page.locator(".command").last
    expect(last).not_to_be_in_viewport()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("End")
    expect(last).to_be_in_viewport()
    assert page.evaluate("scrollY") == before
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name=RESUMES)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").locator("h2")).to_be_in_viewport()


def test_back_from_the_totals_returns_to_the_search(visit, site):
    page = visit(site)
    page.get_by_label("Search").fill("resume")
    page.get_by_role("link", name="See the totals").press("Enter")
    expect(page.locator("#totals")).to_be_in_viewport()
    page.go_back()
    expect(page.get_by_label("Search")).to_have_value("resume")
    expect(page.get_by_label("Search")).to_be_in_viewport()
    expect(page.get_by_role("link", name="See the totals")).to_be_focused()


def test_the_focus_follows_a_cards_link_and_comes_back(visit, old_release):
    page = visit(old_release)
    link = page.get_by_role("link", name="Tests that need a device")
    link.press("Enter")
    expect(page.get_by_role("status")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()
    expect(link).to_be_in_viewport()


def test_a_cards_group_holds_until_it_is_removed(visit, old_release):
    page = visit(old_release)
    page.get_by_role("link", name="Tests that need a device").click()
    page.get_by_label("Show").select_option("mended")
    answer = ask(page)
    assert answer.tests == {}
    assert "Only tests that need a device" in answer.text
    page.get_by_role("link", name="Remove").click()
    assert len(ask(page).tests) == 6
