"""CUDA's generators, memory figures and streams. test_redirect.py runs this file, redirected."""

import copy
import warnings

import pytest
import torch


def draw(**options):
    return torch.rand(4, device="cuda", **options).tolist()


def test_seeds_and_states():
    torch.cuda.manual_seed_all(3)
    state, states, first = torch.cuda.get_rng_state(), torch.cuda.random.get_rng_state_all(), draw()
    assert torch.cuda.initial_seed() == 3
    assert draw() != first
    for rewind in (
        lambda: torch.cuda.manual_seed(3),
        lambda: torch.cuda.set_rng_state(state, "cuda:0"),
        lambda: torch.cuda.set_rng_state_all(states * 8),
    ):
        rewind()
        with torch.random.fork_rng([torch.device("cuda:0")], device_type="cuda"):
            draw()
        assert draw() == first


def test_a_state_from_another_kind_of_device_gives_a_repeatable_run():
    def after(byte):
        torch.cuda.set_rng_state(torch.full((816,), byte, dtype=torch.uint8))
        return draw()

    assert after(1) == after(1) != after(2)


def test_generators():
    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert draw(generator=generator) == draw(generator=torch.Generator("cuda:0").manual_seed(1))
    assert type(copy.deepcopy(torch.Generator())) is torch._C.Generator


@pytest.mark.skipif(torch.backends.mps.is_built() and torch.__version__ < "2.13", reason="MPS keeps no peak")
def test_memory_figures():
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, (free, total) = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()
    block = torch.empty(2**24, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated("cuda:0") == before + 2**24 <= torch.cuda.memory_reserved(0)
    assert torch.cuda.mem_get_info() == (free - 2**24, total)
    del block
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"]
    assert torch.cuda.memory.max_memory_allocated() == before + 2**24
    assert "256.0 MiB" in torch.cuda.memory_summary()


@pytest.mark.parametrize("home", [torch, torch.cuda])
def test_out_of_memory_is_caught_by_its_class_and_nothing_else_is(home):
    def caught(work):
        try:
            work()
        except home.OutOfMemoryError:
            return True
        except RuntimeError:
            return False

    assert caught(lambda: torch.empty(2**30, device="cuda")) is True
    assert caught(lambda: torch.ones(2, device="cuda") + torch.ones(3, device="cuda")) is False


def test_streams_and_events():
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    side = torch.cuda.Stream(device="cuda:0", priority=-1)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("upload"):
        assert torch.cuda.current_stream() == side
        batch = torch.ones(3).cuda(non_blocking=True)
    torch.cuda.current_stream().wait_event(side.record_event())
    batch.record_stream(torch.cuda.current_stream())
    end.record(torch.cuda.current_stream())
    torch.cuda.synchronize("cuda")
    assert start.elapsed_time(end) > 0
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert isinstance(torch.cuda.current_stream(), torch.cuda.Stream)


def test_pinned_memory_and_copies_whose_source_is_gone():
    assert torch.ones(2).pin_memory().is_pinned()
    assert torch.ones(2, pin_memory=True).is_pinned()
    assert not torch.ones(2).is_pinned()
    copies = [
        torch.ones(64).pin_memory().to("cuda", non_blocking=True),
        torch.ones(64).cuda(None, True),
        torch.ones(64).to("cuda", torch.float32, True),
    ]
    assert [tensor.sum().item() for tensor in copies] == [64] * 3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(list(torch.utils.data.DataLoader(torch.ones(4, 1), pin_memory=True))) == 4
