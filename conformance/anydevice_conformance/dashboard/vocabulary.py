"""Every spelling that the search understands, and what it stands for.

Snowball's stemmer decides which spellings are forms of one word. It runs here, and the page looks them up.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import snowballstemmer

from ..results import Test
from . import topics
from .columns import Column

# Devices that nobody has tested are here too, so that the page can say so.
_DEVICES = {
    "Apple": "apple apple-silicon mac macs macbook macbook-pro macbook-air mac-mini mac-studio mac-pro imac "
    "macintosh macos mac-os osx os-x metal mps mbp ventura sonoma sequoia tahoe",
    "AMD": "amd radeon instinct rocm hip ryzen ryzen-ai ryzen-ai-max strix strix-halo rdna rdna2 rdna3 rdna4 "
    "cdna navi vega steam-deck",
    "Cambricon": "cambricon mlu siyuan",
    "OpenCL": "opencl ocl",
    "Vulkan": "vulkan torchvulkan",
    "NVIDIA": "nvidia geforce rtx gtx tesla jetson",
    "Intel": "intel intel-arc arc xpu gaudi hpu",
    "Ascend": "ascend huawei npu",
    "a TPU": "tpu",
    "a phone or tablet": "iphone ipad android phone snapdragon qualcomm",
    "a Raspberry Pi": "raspberry raspberry-pi",
}
# The words of a question that say nothing of its subject.
_FILLERS = """
a able about actually after again air all already also am an and any anybody anyone anything are aren as at
be been before being both bought box broke broken but buy by can cannot cant card chip code compare
compatible computer correct correctly could crash currently d desktop device did didn do does doesn doesnt
doing don dont during each either enough error even ever every everything face fail failure file find fine
for from get give go going good got gpu graphics guys had has have hello help here hey hf hf-anydevice hi
home how hugging huggingface i if in into is isn issue it its just kind know laptop let library like ll
local locally look m machine make many max may me mean mend might mine model more most much must my need new
nice no not now o of often ok okay old on one only onto or other our own pass pc please possible pro problem
program properly pytorch question re ready really reliable result right run s safe safely same say script
see seem server should show simple since so some somehow someone something sort status still such support
sure t take tell test than thanks that the their them then there these they thing this through to today too
torch transformers true trust try ultra under up us usable use ve versus very via vs w want was way we well
were what whats when whether which while who why will with won wonder wont work workstation worth would yes
yet you your
"""
_ENDINGS = ("", "s", "e", "es", "ed", "ing", "er", "ion", "ation", "able", "ly", "y", "ies", "ied")
_stem = functools.cache(snowballstemmer.stemmer("english").stemWord)


class _Term(NamedTuple):
    kind: str
    title: str
    spellings: list[str]
    tests: Iterable[int] = ()
    topic: topics.Topic | None = None


@functools.cache
def _forms(word: str) -> frozenset[str]:
    if len(word) < 3 or not (word.isascii() and word[-1].isalpha()):
        return frozenset({word})
    stem = _stem(word)
    spellings = {root + ending for root in (stem, stem.rstrip("eiy")) for ending in _ENDINGS}
    spellings |= {stem + stem[-1] + "ing", stem + stem[-1] + "ed", word + "s"}
    return frozenset({word, *(spelling for spelling in spellings if _stem(spelling) == stem)})


def _joined(names: str) -> list[str]:
    """The page joins neighbouring words in the same way, so "fine tuning" is "fine-tuning"."""
    return [re.sub(r"[\W_]", "", name.lower()) for name in names.split()]


def _all_forms(words: Iterable[str]) -> list[str]:
    return sorted({form for word in words for form in _forms(word)})


def _words(text: str) -> set[str]:
    """A name such as `LoraConfig` counts whole and in its parts."""
    return set(re.findall(r"[^\W_]+", f"{text} {re.sub('(?<=[a-z])(?=[A-Z])', ' ', text)}".lower()))


def vocabulary(tests: Sequence[Test], columns: Sequence[Column]) -> dict[str, Any]:
    """`terms` lists the tests of each term by their places, and `spellings` leads to a term's place."""
    terms: list[dict[str, Any]] = []
    spellings: dict[str, int] = {}
    # A later term takes a spelling from an earlier one, and a name as it is written beats any other form.
    names: dict[str, int] = {}
    fillers = _Term("filler", "", _all_forms(_joined(_FILLERS)))
    known = {device: device for column in columns for device in devices_of(column)} | _DEVICES
    devices = [_Term("device", device, _all_forms(_joined(typed))) for device, typed in known.items()]
    for term in (*_plain_words(tests), *_models(tests), fillers, *_topics(tests), *devices):
        spellings |= dict.fromkeys(term.spellings, len(terms))
        names |= dict.fromkeys(_joined(term.topic.names) if term.topic else (), len(terms))
        terms.append({"kind": term.kind, "title": term.title, "tests": sorted(term.tests)})
        if term.topic:
            terms[-1] |= {"implied": _all_forms(term.topic.implied.split()), "isProof": term.topic.is_proof}
    return {"terms": terms, "spellings": list((spellings | names).items())}


def _plain_words(tests: Sequence[Test]) -> Iterator[_Term]:
    places, words = collections.defaultdict(set), collections.defaultdict(set)
    for place, test in enumerate(tests):
        for word in _words(f"{test.id} {test.feature}"):
            places[_stem(word)].add(place)
            words[_stem(word)].add(word)
    # The thousands of parameters are names of models and operators, which have no other forms.
    prose = _words(" ".join({test.id.partition("[")[0] for test in tests}))
    for stem, alike in sorted(words.items()):
        spellings = sorted({*alike, *_all_forms(alike & prose)})
        yield _Term("word", min(sorted(alike), key=len), spellings, places[stem])


def _models(tests: Sequence[Test]) -> Iterator[_Term]:
    """A model's name finds its variants too, so that "qwen" and "qwen3" both find qwen3_moe."""
    places = collections.defaultdict(list)
    for place, test in enumerate(tests):
        places[topics.model_of(test)].append(place)
    places.pop(topics.NO_MODEL, None)
    families = {found[0] for model in places if (found := re.match(r"[a-z]{3,}\d*(?<=\d)(?![a-z])", model))}
    for name in sorted({*places, *families, *(family.rstrip("0123456789") for family in families)}):
        variants = [
            model for model in places if model.startswith(name) and not model[len(name) :][:1].isalpha()
        ]
        members = [place for model in variants for place in places[model]]
        yield _Term("model", name, _joined(name), members)


def _topics(tests: Sequence[Test]) -> Iterator[_Term]:
    places = collections.defaultdict(list)
    for place, test in enumerate(tests):
        for topic in topics.topics_of(topics.plain_name(test)):
            places[topic].append(place)
    for topic in topics.TOPICS:
        yield _Term("topic", topic.title, _all_forms(_joined(topic.names)), places[topic], topic)


def devices_of(column: Column) -> list[str]:
    """A Radeon that runs Vulkan answers to both names. A backend that we do not know answers to its own."""
    words = _words(f"{column.device.backend} {column.title}")
    named = [device for device, names in _DEVICES.items() if words.intersection(names.split())]
    return named or [column.device.backend]
