"""Each cause of slowness, planted and mended. test_profiler.py runs this file on simulated devices.

A planted cause must be the only finding, and be found at the line marked `# here`.
"""

import gc
import linecache
import time
import tracemalloc
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from hf_anydevice.diagnose.profiler import _recorder, _trace
from hf_anydevice.diagnose.profiler._session import Session

STEPS = 16


def profiled(script, *arguments, trace=None):
    session = Session(trace)
    session.start()
    try:
        script(*arguments)
    finally:
        report = session.stop()
    return report


def training(steps=STEPS, width=256, rows=128):
    """Yields the loss of each step of a loop with nothing wrong in it."""
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = model(torch.randn(rows, width).cuda()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.detach()


def item(planted):
    for step, loss in enumerate(training(40)):
        if planted or step % 3 == 0:
            loss.item()  # here


def condition(planted):
    for loss in training():
        _ = 0 if planted and loss > 9 else torch.where(loss > 9, 0, loss)  # here


def printing(planted):
    losses = [f"{loss:.2f}" if planted else loss for loss in training()]  # here
    return [float(loss) for loss in losses * 5]


def mask(planted):
    x = torch.randn(9).cuda()
    for _ in training():
        x[x > 5] = 0
        _ = x[x > 0] if planted else x * (x > 0)  # here


def explicit_wait(planted):
    for _ in training():
        if planted:
            torch.cuda.synchronize()  # here
    torch.cuda.synchronize()


def one_by_one(planted):
    x = torch.randn(60).cuda()
    return [x[i].item() for i in range(60)] if planted else x.tolist()  # here


def download(planted):
    kept = [loss.cpu() if planted else loss for loss in training()]  # here
    torch.stack(kept).cpu()
    return {
        name: weight.cpu()
        for name, weight in nn.Transformer(8, 2, dim_feedforward=8, batch_first=True)
        .cuda()
        .state_dict()
        .items()
    }


def same_upload(planted):
    table = torch.ones(8) if planted else torch.ones(8).cuda()
    buffer = torch.ones(8)
    for loss in training():
        _ = loss * table.cuda()  # here
        buffer.normal_().cuda()


def tiny_uploads(planted):
    return [torch.tensor(i, device="cuda") for i in range(60)] if planted else torch.arange(60).cuda()  # here


def fallback(planted):
    x = torch.ones(4).cuda()
    warnings.simplefilter("ignore")
    for _ in range(3):
        _ = x.mode() if planted else x.median()  # here
        x.cpu().mode()


def shapes(planted):
    layer = nn.Linear(256, 256).cuda()
    for length in range(100, 130):
        layer(torch.ones(length if planted else -(-length // 16) * 16, 256).cuda())  # here


def unfused_attention(planted):
    q = torch.ones(
        1, 4, 1024, 24 if planted else 32, device="cuda", dtype=torch.float32 if planted else torch.bfloat16
    )
    # No kernel that saves memory gives a mask its gradient.
    mask = torch.zeros(1, 1024, device="cuda", requires_grad=True) if planted else None
    dropout_p = 0.1 if planted and torch.__version__ >= "2.16" else 0.0  # but Metal's, which drops nothing
    functional.scaled_dot_product_attention(q, q, q, mask, dropout_p)  # here


def written_out_attention(planted):
    from flash_attn import flash_attn_func

    q = torch.ones(1, 1, 1024, 8, device="cuda", requires_grad=True)
    _ = (q @ q.mT).softmax(-1) @ q if planted else flash_attn_func(*[q.transpose(1, 2)] * 3)  # here
    torch.ones(1024, 2000, device="cuda").softmax(-1)


def attention_weights(planted):
    x = torch.ones(1024 if planted else 64, 1, 8).cuda()
    nn.MultiheadAttention(8, 1).cuda()(x, x, x)  # here


def small(planted):
    size = 8 if planted else 256
    x, layer = torch.ones(size, size).cuda(), nn.Linear(size, size).cuda()
    with torch.no_grad():
        for _ in range(120):
            x = layer(x).tanh()  # here


def left_on_cpu(planted):
    device = "cpu" if planted else "cuda"
    layer = nn.Conv2d(8, 8, 3).to(device)
    for _ in range(6):
        layer(torch.ones(4, 8, 32, 32, device=device))  # here
    nn.Linear(4, 4)(torch.ones(4))


def loading(planted):
    def collate(samples):
        time.sleep(0.05 if planted else 0)

    for _ in DataLoader(range(7), collate_fn=collate):  # here
        time.sleep(0 if planted else 0.05)


def nearly_full(planted):
    torch.cuda.reset_peak_memory_stats()
    torch.empty((240 if planted else 120) * 2**20, dtype=torch.uint8, device="cuda")  # here
    torch.cuda.reset_peak_memory_stats()


def too_full(planted):
    try:  # noqa: SIM105
        torch.empty(2**30 if planted else 1, device="cuda")  # here
    except torch.cuda.OutOfMemoryError:
        pass


CAUSES = [
    (item, "host-sync", 40),
    (condition, "host-sync", STEPS),
    (printing, "host-sync", STEPS),
    (mask, "host-sync", STEPS),
    (explicit_wait, "host-sync", STEPS),
    (one_by_one, "host-sync", 60),
    (download, "copies", STEPS),
    (same_upload, "copies", STEPS - 1),
    (tiny_uploads, "copies", 60),
    (fallback, "cpu-fallback", 3),
    (shapes, "changing-shapes", 30),
    (unfused_attention, "quadratic-attention", 1),
    (written_out_attention, "quadratic-attention", 1),
    (attention_weights, "quadratic-attention", 1),
    (small, "small-work", None),
    (left_on_cpu, "model-on-cpu", 7),
    (loading, "data-wait", 6),
    (nearly_full, "memory", 1),
    (too_full, "memory", 1),
]


@pytest.mark.parametrize(("script", "kind", "count"), CAUSES)
def test_planted(script, kind, count):
    report = profiled(script, True)
    assert [finding.kind for finding in report.findings] == [kind], report.text()
    (finding,) = report.findings
    assert finding.file == __file__
    assert linecache.getline(__file__, finding.line).endswith("# here\n")
    assert count in (None, finding.count)
    assert finding.remedy in " ".join(report.text().split())


@pytest.mark.parametrize("script", [script for script, _, _ in CAUSES])
def test_mended(script):
    report = profiled(script, False)
    assert not report.findings, report.text()


def test_findings_are_ranked():
    def script():
        shapes(True), item(True), loading(True), too_full(True)

    kinds = [finding.kind for finding in profiled(script).findings]
    assert kinds == ["memory", "data-wait", "host-sync", "changing-shapes"]


def test_memory_stays_bounded(monkeypatch):
    monkeypatch.setattr(_trace, "MAX_EVENTS", 20)
    monkeypatch.setattr(_recorder, "MAX_SHAPES", 20)
    sizes = []

    def script():
        layer = nn.Linear(1, 1).cuda()
        tracemalloc.start()
        for step in range(600):
            layer(torch.ones(step + 1, 1).cuda()).sum().item()
            if step in (99, 599):
                gc.collect()
                ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/profiler/_*")])
                sizes.append(sum(block.size for block in ours.traces))

    try:
        assert profiled(script, trace=_trace.Trace()).steps == 599
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 12_000  # less than one number a step
