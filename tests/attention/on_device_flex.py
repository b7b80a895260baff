"""Flex attention against the same rules written out on the CPU. test_devices.py runs this on a device."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from hf_anydevice.backends import probes

flex = pytest.importorskip("torch.nn.attention.flex_attention")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:.*deprecated")
LENGTH = 70


@pytest.fixture
def fresh_compiler():
    """Else earlier tests could use up a function's recompilations, and it would run uncompiled."""
    torch._dynamo.reset_code_caches()


@pytest.fixture
def ours():
    """Our kernel by itself, since a Radeon leaves uncompiled calls to torch."""
    from hf_anydevice.attention.flex.pieces import attend

    return attend


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr("hf_anydevice.attention.flex.pieces.device_tile_bytes", lambda device: 2**15)


def heads(device, key_batch=2, length=LENGTH):
    torch.manual_seed(0)
    shapes = (2, 4, length, 16), (key_batch, 2, length, 16), (key_batch, 2, length, 8)
    here = [torch.randn(shape, requires_grad=True) for shape in shapes]
    return here, [part.detach().to(device).requires_grad_() for part in here]


def written_out(q, k, v, change):
    k, v = (part.repeat_interleave(2, 1) for part in (k, v))
    places = torch.arange(q.shape[2])
    scores = change(q @ k.mT / 4, places[:, None], places)
    is_blind = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    out = (scores.softmax(-1) @ v).masked_fill(is_blind, 0)
    return out, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf)


def causal(scores, q, k):
    return scores.masked_fill(k > q, -torch.inf)


def block_mask(rule, device, batch=None, length=LENGTH):
    return flex.create_block_mask(rule, batch, None, length, length, device=device, BLOCK_SIZE=16)


def assert_same_gradients(got, inputs, expected, expected_inputs):
    def gradients(results, leaves):
        return torch.autograd.grad(sum(part.nan_to_num(neginf=0).sin().sum() for part in results), leaves)

    pairs = zip(
        (*got, *gradients(got, inputs)), (*expected, *gradients(expected, expected_inputs)), strict=True
    )
    for one, other in pairs:
        assert_close(one.cpu(), other, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(("in_pieces", "key_batch"), list(itertools.product((False, True), (1, 2))))
def test_a_window_padding_and_a_learned_bias(ours, in_pieces, key_batch, device, request):
    if in_pieces:
        request.getfixturevalue("small_pieces")
    here, there = heads(device, key_batch)
    table, starts = torch.randn(4, LENGTH, requires_grad=True), torch.tensor([0, 33])
    table_there, starts_there = table.detach().to(device).requires_grad_(), starts.to(device)

    def change(scores, q, k):
        hidden = (k > q) | (q - k > 20) | (k < starts[:, None, None, None])
        return (2 * scores.tanh() + table[:, (q - k).abs()]).masked_fill(hidden, -torch.inf)

    def biased(score, b, h, q, k):
        return 2 * score.tanh() + table_there[h][(q - k).abs()]

    mask = block_mask(lambda b, h, q, k: (k <= q) & (q - k <= 20) & (k >= starts_there[b]), device, 2)
    got = ours(*there, biased, mask, None, True)[:2]
    assert_same_gradients(got, [*there, table_there], written_out(*here, change), [*here, table])


def test_a_rule_may_give_nan_where_the_mask_hides(ours, device):
    here, there = heads(device)
    mask = block_mask(lambda b, h, q, k: k <= q, device)
    got = ours(*there, lambda score, b, h, q, k: score * (q - k + 1).sqrt(), mask, None, True)[:2]
    expected = written_out(*here, lambda scores, q, k: causal(scores * (q - k + 1).abs().sqrt(), q, k))
    assert_same_gradients(got, there, expected, here)


def test_blocks_count_without_a_function(ours, small_pieces, device):
    here, there = heads(device, length=64)
    counts, indices = torch.ones(1, 1, 4), torch.arange(4)[:, None].expand(1, 1, 4, 4)
    mask = flex.BlockMask.from_kv_blocks(counts.int().to(device), indices.int().to(device), BLOCK_SIZE=16)
    expected = written_out(*here, lambda scores, q, k: scores.masked_fill(q // 16 != k // 16, -torch.inf))
    assert_same_gradients(ours(*there, None, mask, None, True)[:2], there, expected, here)


def test_backward_uses_what_the_closure_held_at_the_call(ours, small_pieces, device):
    here, there = heads(device)
    slopes = torch.full((4,), 0.5, device=device)
    got = ours(*there, lambda score, b, h, q, k: score * slopes[h], None, None, True)[:2]
    slopes = torch.full((4,), 3.0, device=device)
    assert_same_gradients(got, there, written_out(*here, lambda scores, q, k: scores * 0.5), here)

    out = ours(*there, lambda score, b, h, q, k: score * slopes[h], None, None, True)[0]
    slopes.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_no_scores_are_kept_for_the_backward_pass(ours, small_pieces, device):
    _, there = heads(device, length=256)
    kept = {}

    def note(saved):
        kept[saved.untyped_storage().data_ptr()] = saved.untyped_storage().nbytes()
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        ours(*there, lambda score, b, h, q, k: score.tanh(), None, None, True)
    assert 0 < sum(kept.values()) < 2 * 4 * 256**2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda q, k, v: (q[0], k[0], v[0]), "takes tensors of"),
        (lambda q, k, v: (q[:, :3], k, v), "heads"),
        (lambda q, k, v: (q, k, v[:, :, 1:]), "a value for each key"),
        (lambda q, k, v: (q.half(), k, v), "one dtype"),
        (lambda q, k, v: (q[:, :, 1:], k, v), "made for the lengths"),
    ],
)
def test_a_wrong_call_names_its_cause(ours, change, cause, device):
    with pytest.raises(ValueError, match=cause):
        ours(*change(*heads(device)[1]), None, block_mask(flex.noop_mask, device), None, True)


@pytest.mark.parametrize(
    "settings", [{}, {"backend": "aot_eager"}, {"backend": "aot_eager", "fullgraph": True}], ids=str
)
def test_compiled_with_gradients(settings, device, fresh_compiler):
    here, there = heads(device)
    make_mask = torch.compile(flex.create_block_mask, **settings)
    places = torch.arange(LENGTH, device=device)
    mask = make_mask(lambda b, h, q, k: places[k] <= places[q], None, None, LENGTH, LENGTH, device=device)
    attend = torch.compile(flex.flex_attention, **settings)
    got = attend(*there, block_mask=mask, enable_gqa=True, return_lse=True)
    assert_same_gradients(got, there, written_out(*here, causal), here)


def test_a_block_mask_made_in_pieces_is_torchs(device, monkeypatch):
    from hf_anydevice.attention.flex import block_mask as pieces

    monkeypatch.setattr(pieces, "device_tile_bytes", lambda device: 1)
    call = (lambda b, h, q, k: (k <= q + h) & (q - k < 20 + 30 * b), 2, 3, LENGTH, 50)
    options = {"device": device, "BLOCK_SIZE": (16, 8)}
    got = pieces.block_mask_in_pieces(flex.create_block_mask, *call, **options)
    for one, other in zip(got.as_tuple(), flex.create_block_mask(*call, **options).as_tuple(), strict=True):
        assert torch.equal(one, other) if torch.is_tensor(one) else one == other


def test_autocast_and_the_largest_score(device):
    here, there = heads(device)
    with torch.autocast(device.type, torch.float16):
        out, extras = flex.flex_attention(
            *(part.detach() for part in there), enable_gqa=True, return_aux=flex.AuxRequest(max_scores=True)
        )
    assert out.dtype == torch.float16 and extras.lse is None
    largest = (here[0] @ here[1].repeat_interleave(2, 1).mT / 4).amax(-1)
    assert_close(extras.max_scores.cpu(), largest, atol=0.02, rtol=0)
    assert_close(out.cpu().float(), written_out(*here, lambda scores, q, k: scores)[0], atol=0.02, rtol=0)


def test_calls_that_torch_runs_are_left_to_it(device, monkeypatch, fresh_compiler):
    monkeypatch.setattr("hf_anydevice.attention.flex.route.attend", None)
    places = ["cpu"] if device.type == "mlu" else ["cpu", device]
    for place, compiles in itertools.product(places, (False, True)):
        here, there = heads(place)
        attend = flex.flex_attention
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiles else attend
        out = attend(*(part.detach() for part in there), enable_gqa=True)
        assert_close(out.cpu(), written_out(*here, lambda scores, q, k: scores)[0])
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        flex.flex_attention(*heads("cpu")[0], enable_gqa=True)


def test_the_compiler_can_be_probed_while_it_traces():
    """The CPU stands for a device whose compiler works."""
    from hf_anydevice._modes import constant_when_compiled

    works = constant_when_compiled(lambda: probes.compiles(torch.device("cpu")))
    assert (
        torch.compile(lambda x: x + 1 if works() else x, backend="aot_eager", fullgraph=True)(torch.ones(()))
        == 2
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_a_model_trains_and_generates(model_type, device, fresh_compiler):
    from small_models import build  # which imports transformers

    torch.manual_seed(0)
    ids, mask = torch.randint(1, 30, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    results = []
    for name, place in (("flex_attention", device), ("eager", "cpu")):
        model = build("causal", model_type, name).to(place)
        batch = {"input_ids": ids.to(place), "attention_mask": mask.to(place)}
        model(**batch).logits[mask.bool().to(place)].sin().sum().backward()
        gradients = [weight.grad.cpu() for weight in model.model.layers[0].self_attn.parameters()]
        results.append((gradients, model.generate(**batch, max_new_tokens=3, do_sample=False).cpu()))
    assert_close(*results, atol=1e-3, rtol=1e-3)
