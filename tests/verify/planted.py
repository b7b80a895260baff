"""Trains one seeded model under each planted fault, and prints what the verifier blames, as JSON.

Usage: planted.py CORRUPTION…, as the simulator's option takes them. Each gets a forked process.
"""

import dataclasses
import json
import multiprocessing
import runpy
import sys
import warnings

import torch
import torch._dynamo  # the optimizer would import it in each process
from torch import nn

import anydevice_simulator
import hf_anydevice
from anydevice_simulator import corruption


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(200, 24)
        self.blocks = nn.Sequential(*(self.block() for _ in range(3)))
        self.head = nn.Linear(24, 200, bias=False)
        self.head.weight = nn.Parameter(self.head.weight.detach().T.contiguous().T)
        self.adapter = nn.Parameter(torch.zeros(4, 24, 24))

    @staticmethod
    def block():
        return nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))

    def forward(self, tokens):
        hidden = self.blocks(self.embed(tokens))  # the blocks' line
        return self.head(nn.functional.dropout(hidden, 0.1) + torch.tanh(hidden @ self.adapter))


def train(dtype):
    torch.manual_seed(0)
    model = Model().to("mps", dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5 if dtype == torch.float32 else 1e-2, eps=1e-4)
    for _ in range(4):
        tokens = torch.randint(200, (4, 9)).to("mps")
        logits = model(tokens)
        nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.zeros(40, 60, device="mps").T.normal_()
    torch.add(logits.detach(), 1, out=torch.zeros_like(logits).repeat(1, 1, 2)[..., ::2])


def status_of(script):
    try:
        runpy.run_path(script)
    except SystemExit as ending:
        return int(ending.code)


def blame(case):
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr
    planted, _, dtype = case.partition("@")
    if planted:
        corruption.install(anydevice_simulator.parse(f"mps,corrupt={planted}"))
    with hf_anydevice.verify() as report:
        train(getattr(torch, dtype or "float32"))
    return [dataclasses.asdict(fault) | {"status": status_of(fault.script)} for fault in report.faults]


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(sys.argv[1:], pool.map(blame, sys.argv[1:], 1), strict=True))))
