"""Loads a model whose code comes with it."""

from __future__ import annotations

import json
import textwrap
import uuid
from pathlib import Path
from typing import Any

import transformers

_MODEL = """
import torch
from transformers import PretrainedConfig, PreTrainedModel
{top}

class Config(PretrainedConfig):
    model_type = "with-its-own-code"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
{forward}
"""


def model(parent: Path, top: str = "", forward: str = "return x", **other_files: str) -> Any:
    # transformers keeps code by the folder's name, so no two share one.
    (folder := parent / f"model_{uuid.uuid4().hex}").mkdir()
    body = textwrap.indent(textwrap.dedent(forward), " " * 8)
    files = {"modeling": _MODEL.format(top=textwrap.dedent(top), forward=body), **other_files}
    for name, code in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(code), encoding="utf-8")
    classes = {"AutoConfig": "modeling.Config", "AutoModel": "modeling.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "with-its-own-code", "auto_map": classes}))
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return transformers.AutoModel.from_config(config, trust_remote_code=True)
