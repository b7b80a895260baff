"""The simulated Mac's `torch.mps.compile_shader`, on shaders that are not ours."""

import re
from pathlib import Path

import pytest
import torch
from simulated_mac import Mac

pytestmark = pytest.mark.skipif(
    not hasattr(torch.mps, "compile_shader"), reason="torch has no compile_shader"
)

HEAD = "#include <metal_stdlib>\nusing namespace metal;\n"
SHADER = f"""{HEAD}
kernel void copy(device float* to, device const float* from, uint i [[thread_position_in_grid]]) {{
  to[i] = from[i];
}}
kernel void numbers(device float* to, constant long& whole, constant float& real, constant long* list) {{
  to[0] = whole; to[1] = real; to[2] = list[1];
}}
kernel void places(device uint4* to, uint2 at [[thread_position_in_grid]],
                   uint2 size [[threads_per_threadgroup]], uint2 group [[threadgroup_position_in_grid]],
                   uint lane [[thread_index_in_simdgroup]]) {{
  to[at.y * 5 + at.x] = uint4(group.x, group.y, size.x, lane);
}}
kernel void lanes(device float* to, uint i [[thread_position_in_grid]]) {{
  if (i % 2) to[i] = simd_sum(1.0f);
  else to[i] = simd_shuffle_xor(float(i), 2);
}}
kernel void race(device float* to, constant long& waits, uint i [[thread_position_in_threadgroup]]) {{
  threadgroup float first;
  if (i == 0) first = 7;
  if (waits == 1 || (waits == 2 && i < 32)) threadgroup_barrier(mem_flags::mem_threadgroup);
  to[i] = first;
}}
kernel void narrow(device half* halves, device bfloat* bfloats, device float* back, device const float* from,
                   uint i [[thread_position_in_grid]]) {{
  halves[i] = from[i]; bfloats[i] = bfloat(from[i]); back[i] = halves[i];
}}
kernel void wide(device uint4* to, device const uchar* from) {{
  *to = *reinterpret_cast<device const uint4*>(from);
}}
"""


@pytest.fixture(scope="module")
def mac():
    yield (process := Mac())
    process.close()


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("name", "dtype"), [("float", torch.float32), ("bfloat", torch.bfloat16)])
def test_it_runs_torchs_own_attention(mac, name, dtype, is_reversed):
    """That kernel has 32 SIMD groups, which exchange their sums through threadgroup memory."""
    if not torch.__version__.startswith("2.13"):
        pytest.skip("the kernel's parameters are those of torch 2.13")
    header = Path(torch.__file__).parent / "include/ATen/native/mps/kernels/DecodeAttention.h"
    # Two of its hundreds of instances are enough.
    text = re.sub(r"(?m)^INSTANTIATE_SDPA_VECTOR_HEADS\(.*$", "", header.read_text())
    instances = (
        f'INSTANTIATE_SDPA_VECTOR_ONE({one}, 64, 64, false, false, float, "")' for one in ("float", "bfloat")
    )
    source = "\n".join([HEAD, "#include <c10/metal/common.h>", text, *instances])
    generator, heads, keys = torch.Generator().manual_seed(0), 4, 77
    query, key, value = (
        torch.randn(*shape, 64, generator=generator).to(dtype) for shape in [(heads, 1), (2, keys), (2, keys)]
    )
    strides = [[64, keys * 64, keys * 64, 0], [64, 64, 64, 0]]
    sizes = [2, keys, *strides, 64**-0.5, query, [0] * 4, [0, 0, 0, heads]]
    found = mac.launch(
        *(source, f"sdpa_vector_{name}_64_64", query, key, value, torch.zeros_like(query), *sizes),
        threads=(heads * 1024, 1, 1),
        group_size=(1024, 1, 1),
        arg_casts=dict.fromkeys((4, 5, 6, 7, 10, 11), "int32"),
        is_reversed=is_reversed,
    )[3]
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(one.double()[None] for one in (query, key, value)), enable_gqa=True
    )
    torch.testing.assert_close(found, exact[0].to(dtype))


def test_a_tensor_is_its_storage_from_its_offset_whatever_its_strides(mac):
    found, _ = mac.launch(SHADER, "copy", torch.zeros(3), torch.arange(9.0)[2::2])
    assert found.tolist() == [2, 3, 4]


def test_numbers_arrive_as_int64_and_float32(mac):
    found, *_ = mac.launch(SHADER, "numbers", torch.zeros(3), 2**40, 0.5, [1, -(2**33)], threads=1)
    assert found.tolist() == [2**40, 0.5, -(2**33)]


def test_only_a_scalar_may_come_from_the_host(mac):
    assert mac.launch_with_host_tensor(SHADER, "copy", torch.zeros(1), 1.5)[0].item() == 1.5
    with pytest.raises(RuntimeError, match="Passed CPU tensor to MPS op"):
        mac.launch_with_host_tensor(SHADER, "copy", torch.zeros(1), [1.5])


def test_threadgroups_at_the_edge_are_smaller(mac):
    [found] = mac.launch(SHADER, "places", torch.zeros(3, 5, 4).int(), threads=(5, 3), group_size=(4, 2))
    assert found[1, 2].tolist() == [0, 0, 4, 6] and found[1, 4].tolist() == [1, 0, 1, 1]
    assert found[2, 4].tolist() == [1, 1, 1, 0]


def test_only_the_lanes_that_reach_a_call_take_part(mac):
    [found] = mac.launch(SHADER, "lanes", torch.zeros(40))
    assert found[1::2].tolist() == [16] * 16 + [4] * 4
    assert found[::2].tolist() == [lane ^ 2 for lane in range(0, 40, 2)]


def test_a_missing_barrier_shows_in_one_order_of_threads(mac):
    def is_right(waits, is_reversed):
        return bool(
            (mac.launch(SHADER, "race", torch.zeros(64), waits, is_reversed=is_reversed)[0] == 7).all()
        )

    assert is_right(0, False) and not is_right(0, True)
    with pytest.raises(RuntimeError, match="only some threads of a threadgroup reached a barrier"):
        is_right(2, False)
    assert is_right(1, False) and is_right(1, True)


def test_half_precision_rounds_as_torchs_does(mac):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()
    values = torch.cat(
        [halves, (halves[1:] + halves[:-1]) / 2, halves * 1.0003, torch.tensor([65520.0, 1e-9])]
    )
    expected = [values.half(), values.bfloat16(), values.half().float()]
    found = mac.launch(SHADER, "narrow", *map(torch.zeros_like, expected), values)
    torch.testing.assert_close(list(found[:3]), expected, rtol=0, atol=0, equal_nan=True)


def test_the_sanitizer_finds_a_stray_or_misaligned_read(mac):
    assert mac.launch(SHADER, "copy", torch.zeros(3), torch.ones(3), is_sanitized=True)[0].tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="heap-buffer-overflow"):
        mac.launch(SHADER, "copy", torch.zeros(4), torch.ones(3), is_sanitized=True)
    with pytest.raises(RuntimeError, match="misaligned"):
        data = torch.zeros(20, dtype=torch.uint8)[4:]
        mac.launch(SHADER, "wide", torch.zeros(4).int(), data, threads=1, is_sanitized=True)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "words"),
    [
        ("absent", [], {}, "Failed to create function state object for: absent"),
        ("copy", [torch.ones(1)], {}, "takes 2 buffers"),
        ("copy", [torch.ones(1), None], {}, "Unsupported argument type"),
        ("copy", [torch.ones(1), []], {}, "Empty list"),
        ("copy", [1.0, 1.0], {}, "Number of threads is undefined"),
        ("lanes", [torch.ones(1)], {"group_size": 2048}, "exceeds 1024"),
        ("lanes", [torch.ones(1)], {"group_size": (1, 1)}, "same number of dimensions"),
    ],
)
def test_a_wrong_launch_raises(mac, name, arguments, options, words):
    with pytest.raises((RuntimeError, ValueError), match=words):
        mac.launch(SHADER, name, *arguments, **options)


def around(body, before=""):
    return f"{HEAD}{before}\nkernel void one(device float* out, constant float* given) {{ {body} }}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (around("out[0] = absent;"), "program_source:4.*absent"),
        (around("double wide = 1;"), "program_source:4: error: 'double' is not supported"),
        (around("float* same = out;"), "explicit address space"),
        (around("", "void set(float& to) { to = 1; }"), "explicit address space"),
        (around("thread float* same = out;"), "leaves its address space"),
        (around("set(out);", "void set(threadgroup float* to) {}"), "leaves its address space"),
        (around("device const float* same = given;"), "leaves its address space"),
        (around("threadgroup float all[2]; device float* same = all;"), "leaves its address space"),
        (around("given[0] = 1;"), "read-only"),
        (around("", "const float levels[2] = {1, 2};"), "must reside in constant address space"),
        (around("bfloat narrow = out[0];"), "conversion"),
        (around("float4 wide = half4(1);"), "conversion"),
        (around("out[0] = max(1u, 2);"), "no matching function"),
        (around("out[0] = simd_sum(bfloat(1));"), "no matching function"),
        (around("out[0] = as_type<float>(ushort(1));"), "cannot change the size"),
        (around("").replace("#include <metal_stdlib>", ""), "not included"),
        ("kernel void one(thread float* out) {}", "device or constant address space"),
    ],
    ids=lambda value: value.replace(HEAD, "").replace("\n", "")[-45:],
)
def test_what_metal_refuses_is_a_syntax_error(mac, source, words):
    with pytest.raises(SyntaxError, match=words):
        mac.kernels_of(source)


def test_what_metal_allows_is_not_refused(mac):
    before = """
        struct Pair { float a, b; };
        constant constexpr int SIZE = 2;
        constant const float LEVELS[SIZE] = {1, 2};
        template <typename T> T first(const device T* all) { return all[0]; }
    """
    body = "Pair pair = *reinterpret_cast<device Pair*>(out); out[0] = first(out) * pair.b * LEVELS[1];"
    assert mac.kernels_of(around(body, before)) == ["one"]
