"""Every result must say whether its device was real."""

import os


def is_simulated() -> bool:
    return bool(os.environ.get("HF_ANYDEVICE_SIMULATE", "").strip())
