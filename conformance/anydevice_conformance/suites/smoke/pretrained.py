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
        return download(offline=True) or download(offline=False)
    return Path(folder) if folder else None


def download(offline: bool) -> Path | None:
    """None if it is not to be had."""
    from huggingface_hub import hf_hub_download

    try:
        paths = [hf_hub_download(NAME, file, local_files_only=offline) for file in _FILES]
    except Exception:  # the errors are those of whichever HTTP library this release uses
        return None
    return Path(paths[0]).parent
