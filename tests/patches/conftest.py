import os
import subprocess

import pytest


@pytest.fixture(scope="session")
def git():
    """Git as a contributor runs it, unaffected by this machine's settings."""
    identity = {"NAME": "A contributor", "EMAIL": "contributor@example.invalid"}
    variables = {
        f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()
    }
    variables |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}

    def run(folder, *arguments):
        command = ["git", "-C", str(folder), *map(str, arguments)]
        finished = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.strip()

    return run
