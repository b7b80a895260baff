import os
import sys
from pathlib import Path

import pytest
import torch

import hf_anydevice
from hf_anydevice.attention._tiled import plan, slab

sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture
def device():
    """The CPU, but for a Mac's GPU and the runs that test_devices.py starts on each simulated device."""
    has_device = os.environ.get("HF_ANYDEVICE_SIMULATE") or sys.platform == "darwin"
    return hf_anydevice.device() if has_device else torch.device("cpu")


@pytest.fixture
def set_tile_bytes(monkeypatch):
    """Small tiles make small inputs cross every kind of tile boundary."""

    def choose(size):
        monkeypatch.setattr(plan, "_CPU_TILE_BYTES", size)
        monkeypatch.setattr(slab, "_FEWEST_KEYS_BY_COLUMNS", 40)
        monkeypatch.setattr(plan, "_CPU_ROWS", 16)
        monkeypatch.setattr(plan, "_DEVICE_ROWS", 16)
        monkeypatch.setattr(plan, "_CPU_NARROWEST_BAND_ROWS", 4)
        monkeypatch.setattr(plan, "device_tile_bytes", lambda device: size)

    return choose
