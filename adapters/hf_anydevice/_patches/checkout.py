"""A user's clone of one of the libraries."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from .._messages import UsageError
from .catalogue import LANDMARKS

# Set inside hooks and aliases, they would lead git to another repository than the one that was named.
_REDIRECTING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class GitError(Exception):
    """Its text is what git said."""


class Checkout:
    def __init__(self, folder: Path) -> None:
        self.root = folder
        advice = f"Name a git clone of one of these: {', '.join(LANDMARKS)}."
        try:
            self.root = Path(self.git("rev-parse", "--show-toplevel"))
        except GitError as error:
            raise UsageError(f"{folder} is not a git checkout ({error}). {advice}") from None
        if (head := self.resolve("HEAD")) is None:
            raise UsageError(f"{self.root} has no commit to branch from. Commit its files first.")
        libraries = [name for name, landmark in LANDMARKS.items() if self.resolve(f"HEAD:{landmark}")]
        if not libraries:
            raise UsageError(f"{self.root} is a checkout of something else. {advice}")
        self.head, self.library = head, libraries[0]

    @property
    def git_folder(self) -> Path:
        """Shared by all of the clone's work trees."""
        return self.root / self.git("rev-parse", "--git-common-dir")

    def resolve(self, name: str) -> str | None:
        try:
            return self.git("rev-parse", "--quiet", "--verify", name)
        except GitError:
            return None

    def git(self, *arguments: str, text: str = "", **variables: str) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _REDIRECTING}
        try:
            finished = subprocess.run(
                ["git", "-C", str(self.root), *arguments],
                input=text.encode(),  # as bytes, or Windows would change the line ends
                env={**inherited, "LC_ALL": "C", **variables},
                capture_output=True,
                check=False,
            )
        except FileNotFoundError:
            raise UsageError("git is not installed, or not on the PATH.") from None
        if finished.returncode:
            lines = finished.stderr.decode(errors="replace").strip().splitlines()
            faults = [line.partition(": ")[2] for line in lines if line.startswith(("fatal: ", "error: "))]
            conflicts = [f"both changed {line[2:]}" for line in lines if line.startswith("U ")]
            raise GitError((conflicts or faults or lines or ["git failed"])[-1])
        return os.fsdecode(finished.stdout).rstrip("\r\n")
