"""Makes a branch for each patch. Commits are built in a spare index, so the work tree is never touched."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .._messages import UsageError
from .catalogue import Patch
from .checkout import Checkout, GitError

Outcome = Literal["created", "moved", "up to date", "kept", "already there", "conflict", "failed"]

_BEFORE_SENDING = """\
<!--
Before you send this: it is model-written. Read the project's contribution rules, agree the work on an
issue, review every line and run the test yourself. transformers closes model-written pull requests from
first-time contributors.
-->"""


@dataclass(frozen=True)
class Result:
    patch: Patch
    outcome: Outcome
    detail: str = ""


def descriptions_folder(checkout: Checkout) -> Path:
    return checkout.git_folder / "hf-anydevice"


def make_branches(checkout: Checkout, patches: Sequence[Patch]) -> Iterator[Result]:
    current = checkout.git("branch", "--show-current")
    if current in (patch.branch for patch in patches):
        raise UsageError(
            f"{checkout.root} is on {current}, so every branch would hold that patch too. "
            "Switch to the branch that they should start from."
        )
    for patch in patches:
        try:
            yield _make_branch(checkout, patch)
        except (GitError, OSError) as error:
            yield Result(patch, "failed", str(error))


def _make_branch(checkout: Checkout, patch: Patch) -> Result:
    tip = checkout.resolve(f"refs/heads/{patch.branch}")
    if tip is not None and not _is_untouched(checkout, tip, patch):
        return Result(patch, "kept", "it holds commits of your own")
    try:
        tree = _patched_tree(checkout, patch)
    except GitError as error:
        return Result(patch, "conflict", f"{error}; the patch is for {patch.base}")
    if tree == checkout.resolve(f"{checkout.head}^{{tree}}"):
        return Result(patch, "already there", "HEAD has this change")
    commit = _commit(checkout, tree, patch)
    if commit != tip:
        # Unlike `update-ref`, this refuses a branch that another work tree has checked out.
        checkout.git("branch", "--force", "--no-track", patch.branch, commit)
    _describe(checkout, patch)
    return Result(patch, "created" if tip is None else "up to date" if commit == tip else "moved")


def _patched_tree(checkout: Checkout, patch: Patch) -> str:
    """HEAD's tree with the patch applied. That is HEAD's own tree if it has the change already."""
    with tempfile.TemporaryDirectory() as folder:
        git = functools.partial(checkout.git, GIT_INDEX_FILE=str(Path(folder, "index")))
        apply = functools.partial(git, "apply", "--cached", "--whitespace=nowarn", text=patch.diff)
        git("read-tree", checkout.head)
        try:
            apply("--reverse", "--check")
        except GitError:
            apply("--3way")
        return git("write-tree")


def _commit(checkout: Checkout, tree: str, patch: Patch) -> str:
    """Commit with the patch's own author and date, so that the same HEAD always gives the same commit."""
    name, address = patch.author
    identity = {
        f"GIT_{role}_{field}": value
        for role in ("AUTHOR", "COMMITTER")
        for field, value in (("NAME", name), ("EMAIL", address), ("DATE", patch.date))
    }
    message = f"{patch.subject}\n\n{patch.explanation}\n"
    return checkout.git("commit-tree", "--no-gpg-sign", "-p", checkout.head, tree, text=message, **identity)


def _is_untouched(checkout: Checkout, tip: str, patch: Patch) -> bool:
    """Whether moving the branch would lose nothing but a commit of ours. Amending changes the committer."""
    committers = checkout.git("rev-list", "--format=%ce", "--max-count=2", f"{checkout.head}..{tip}")
    return committers.splitlines()[1::2] in ([], [patch.author[1]])


def _describe(checkout: Checkout, patch: Patch) -> None:
    path = descriptions_folder(checkout) / f"{patch.name}.md"
    if not path.exists():  # the user may have edited it
        path.parent.mkdir(exist_ok=True)
        # Joined, because a pull request keeps each line break.
        paragraphs = [
            part if part.startswith("    ") else " ".join(part.split())
            for part in patch.explanation.split("\n\n")
        ]
        links = [f"Related: {patch.bug}"] if patch.bug else []
        path.write_text(
            "\n\n".join([f"# {patch.subject}", _BEFORE_SENDING, *paragraphs, *links]) + "\n", encoding="utf-8"
        )
