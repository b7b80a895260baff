"""Reads the `git format-patch` files. Their DEP-3 fields are mail headers, which `git am` leaves out."""

from __future__ import annotations

import email
import email.policy
import email.utils
from dataclasses import dataclass
from pathlib import Path

# A file by which each library's checkout is known.
LANDMARKS = {
    "torch": "torch/__init__.py",
    "accelerate": "src/accelerate/__init__.py",
    "transformers": "src/transformers/__init__.py",
    "diffusers": "src/diffusers/__init__.py",
    "peft": "src/peft/__init__.py",
    "sentence-transformers": "sentence_transformers/__init__.py",
}


@dataclass(frozen=True)
class Patch:
    library: str
    name: str
    subject: str
    explanation: str
    diff: str
    author: tuple[str, str]
    date: str
    base: str
    fix: str
    # Why the runtime fix is still needed once this patch is merged. Empty if it retires.
    fix_remains: str
    is_silent: bool
    bug: str
    # "not sent", or where it was sent or merged.
    state: str
    # The devices that prove it, and a pytest `-k` for the fix's checks that it mends, if not all.
    proven_on: tuple[str, ...]
    check: str

    @property
    def branch(self) -> str:
        return f"hf-anydevice/{self.name}"


def series(library: str | None = None) -> list[Patch]:
    libraries = LANDMARKS if library is None else [library]
    return [read(path) for name in libraries for path in sorted((_folder() / name).glob("*.patch"))]


def read(path: Path) -> Patch:
    # Read as text, so that a checkout with Windows line ends gives the same patch.
    head, _, body = path.read_text(encoding="utf-8-sig").partition("\n\n")
    headers = email.message_from_string(head, policy=email.policy.default)
    explanation, _, changes = body.partition("\n---\n")

    def field(name: str) -> str:
        return str(headers.get(name, ""))

    state = "not sent" if field("Forwarded") == "no" else f"sent: {field('Forwarded')}"
    return Patch(
        library=path.parent.name,
        name=path.stem.partition("-")[2],
        subject=field("Subject").removeprefix("[PATCH] "),
        explanation=explanation,
        diff=changes[changes.index("diff --git") :],
        author=email.utils.parseaddr(field("From")),
        date=field("Date"),
        base=field("Base"),
        fix=field("Fix"),
        fix_remains=field("Fix-Remains"),
        is_silent=field("Silent") == "yes",
        bug=field("Bug"),
        state=f"merged: {field('Applied-Upstream')}" if field("Applied-Upstream") else state,
        proven_on=tuple(device.strip() for device in field("Proven-On").split(";")),
        check=field("Check"),
    )


def _folder() -> Path:
    in_wheel = Path(__file__).with_name("series")
    return in_wheel if in_wheel.is_dir() else Path(__file__).parents[3] / "patches"
