"""The result file: one run on one device. People post these, so the format is kept for good."""

from __future__ import annotations

import collections
import enum
import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from . import files
from .errors import ConformanceError

FORMAT = "hf-anydevice-conformance"
VERSION = 1
MAX_BYTES = 128 * 2**20

Mode = Literal["cpu", "stock", "patched"]
MODES: tuple[Mode, ...] = ("cpu", "stock", "patched")

# Their tests were not written for this package, so one may fail on any device.
_SUITES_EXCUSED_BY_CPU = ("accelerate", "architectures", "diffusers", "kernels", "peft", "transformers")
# This suite describes the device's runtime without our fixes, some of which change it on purpose.
STOCK_ONLY_SUITE = "runtime"


# In the error's own line, or that of an error which it was raised from.
_NO_NETWORK = re.compile(
    r"(\A|^E ).*(LocalEntryNotFoundError|OfflineModeIsEnabled|HfHubHTTPError|GatedRepoError|URLError"
    r"|httpx\d*\.\w*Error|requests\.exceptions|ouldn't (connect to|reach) "
    r"|name resolution|Name or service not known)",
    re.MULTILINE,
)


class _Text(str, enum.Enum):
    def __str__(self) -> str:
        return self.value


class Status(_Text):
    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"  # in collection, set-up or tear-down
    CRASH = "crash"
    TIMEOUT = "timeout"
    SKIP = "skip"
    NOT_RUN = "not run"


FAILING = frozenset({Status.FAIL, Status.ERROR, Status.CRASH, Status.TIMEOUT})


class Verdict(_Text):
    REGRESSION = "broken by a fix"
    FAILURE = "unexpected failure"
    UNEXPECTED_PASS = "unexpected pass"
    MENDED = "mended"
    KNOWN = "known failure"
    NOT_APPLICABLE = "does not apply"
    UPSTREAM = "fails on the CPU too"
    PASS = "pass"
    SKIP = "skip"
    NOT_RUN = "not run"


UNEXPECTED = frozenset({Verdict.REGRESSION, Verdict.FAILURE})


class Kind(_Text):
    SIMULATED = "simulated"
    SOFTWARE = "software renderer"
    HARDWARE = "hardware"

    @property
    def label(self) -> str:
        return "real runtime, software renderer" if self is Kind.SOFTWARE else self.value


class Outcome(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    status: Status
    message: str = ""
    seconds: float = 0.0

    @property
    def counted(self) -> Status:
        """A failure of the network says nothing of the device."""
        return Status.NOT_RUN if self.status in FAILING and _NO_NETWORK.search(self.message) else self.status


NOT_RUN = Outcome(Status.NOT_RUN)


class KnownFailure(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    reason: str
    applies: bool = True


class Test(msgspec.Struct, omit_defaults=True, gc=False):
    # `SUITE/FILE::NAME`. An error that stopped a whole file or suite has only the start of that as its id.
    id: str
    feature: str
    cpu: Outcome = NOT_RUN
    stock: Outcome = NOT_RUN
    patched: Outcome = NOT_RUN
    mended_by: tuple[str, ...] = ()
    known: KnownFailure | None = None
    # Why no fix is blamed, although stock passed and patched failed.
    doubt: str = ""

    @property
    def suite(self) -> str:
        return self.id.partition("/")[0]

    @property
    def judged(self) -> Outcome:
        return self.stock if self.suite == STOCK_ONLY_SUITE else self.patched

    @property
    def verdict(self) -> Verdict:
        status = self.judged.counted
        if status is Status.PASS:
            if self.known:
                return Verdict.UNEXPECTED_PASS
            return Verdict.MENDED if self.stock.counted in FAILING else Verdict.PASS
        if status not in FAILING:
            return Verdict.SKIP if status is Status.SKIP else Verdict.NOT_RUN
        if self.stock.status is Status.PASS and not self.doubt:
            return Verdict.REGRESSION  # which no list can excuse
        if self.known:
            return Verdict.KNOWN if self.known.applies else Verdict.NOT_APPLICABLE
        was_collected = "::" in self.id
        if was_collected and self.cpu.counted in FAILING and self.suite in _SUITES_EXCUSED_BY_CPU:
            return Verdict.UPSTREAM
        return Verdict.FAILURE


class Device(msgspec.Struct, frozen=True, omit_defaults=True):
    backend: str
    torch_type: str
    description: str
    kind: Kind
    # What `--simulate` and HF_ANYDEVICE_DEVICE were, for repeating a test.
    profile: str = ""
    chosen: str = ""

    @property
    def name(self) -> str:
        return self.profile or self.backend

    @property
    def label(self) -> str:
        return f"{self.name} ({self.kind.label})"


class Environment(msgspec.Struct):
    python: str
    system: str
    packages: dict[str, str]


class Rungs(msgspec.Struct):
    """What decodes one packed format, and the verdict on each kernel that was tried."""

    rung: str
    verdicts: dict[str, str]


class Decoder(msgspec.Struct, omit_defaults=True):
    weights: str
    weight_bytes: int = 0
    tokens_per_second: float | None = None
    share_of_bandwidth: float | None = None
    rung: str = ""
    limit: str = ""
    error: str = ""


class Decoding(msgspec.Struct):
    """What `hf-anydevice bench --task packed` measures."""

    model: str
    bandwidth: float | None
    decoders: list[Decoder]


class Result(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    started: Annotated[datetime, msgspec.Meta(tz=True)]
    finished: bool = True
    device: Device
    environment: Environment
    notes: list[str] = []
    # What the probes found, by the erratum's name. Only `conformance share` asks, and older files lack it.
    errata: dict[str, str] | msgspec.UnsetType = msgspec.UNSET
    # The same holds for the kernels' trials, by packed format, and for the speed of decoding.
    kernels: dict[str, Rungs] | msgspec.UnsetType = msgspec.UNSET
    decoding: Decoding | msgspec.UnsetType = msgspec.UNSET
    tests: list[Test]

    def verdicts(self) -> collections.Counter[Verdict]:
        return collections.Counter(test.verdict for test in self.tests)


class _Header(msgspec.Struct):
    format: str
    version: Annotated[int, msgspec.Meta(ge=1)]


def write(result: Result, path: Path) -> None:
    files.write_atomically(path, msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n")


def read(path: Path) -> Result:
    text = files.read_text(path, MAX_BYTES)
    try:
        header = msgspec.json.decode(text, type=_Header)
    except (msgspec.ValidationError, RecursionError):
        header = None
    except msgspec.DecodeError as error:
        raise ConformanceError(f"{path} is cut short or is not JSON ({error}). Copy it again.") from None
    if header is None or header.format != FORMAT:
        raise ConformanceError(
            f"{path} is not a conformance result. `hf-anydevice conformance run` writes those."
        )
    if header.version > VERSION:
        raise ConformanceError(
            f"{path} has format version {header.version}, and this release reads {VERSION}. "
            "Upgrade hf-anydevice."
        )
    try:
        result = msgspec.json.decode(text, type=Result)
    except msgspec.DecodeError as error:
        raise ConformanceError(f"{path} is damaged: {error}. Copy it again.") from None
    for test_id, count in collections.Counter(test.id for test in result.tests).items():
        if count > 1:
            raise ConformanceError(f"{path} is damaged: it lists {test_id!r} twice. Copy it again.")
    return result
