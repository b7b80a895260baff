"""Gets the model. The runner does this once, without torch, and hands the folder to its workers."""

from __future__ import annotations

import os
from pathlib import Path

NAME = "distilbert/distilgpt2"
# The model's folder; empty if there is none.
VARIABLE = "ANYDEVICE_CONFORMANCE_MODEL"
_FILES = ("config.json", "model.safetensors")


def locate() -> Path | None:
    if (folder := os.environ.get(VARIABLE)) is None:
        return download()
    return Path(folder) if folder else None


def download() -> Path | None:
    """None with neither a cached copy nor a network."""
    from huggingface_hub import hf_hub_download

    for is_local in (True, False):
        try:
            paths = [hf_hub_download(NAME, file, local_files_only=is_local) for file in _FILES]
        except Exception:  # the errors are those of whichever HTTP library this release uses
            continue
        return Path(paths[0]).parent
    return None
