import pytest

from anydevice_simulator import SimulatorError, parse


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("mps,memory=256MiB", "memory", 256 * 2**20),
        ("mps,memory=1.5GB", "memory", 1_500_000_000),
        ("mps,memory=4096", "memory", 4096),
        ("mps,macos=14.5.1", "macos", (14, 5)),
        ("mps,missing=aten::cumsum+topk", "missing", ("cumsum", "topk")),
        ("rocm,arch=gfx90a:xnack-", "arch", "gfx90a:xnack-"),
        ("mlu,devices=16,", "devices", 16),
        ("mlu,autoload=off", "autoload", False),
        ("mlu,corrupt=mm:row:512+gelu", "corrupt", (("mm", "row", 512), ("gelu", "scaled", 0))),
        ("mps,chip=Apple M4 Max", "chip", "m4max"),
        ("mps,faults=one,Two_b+#3,shrink=2", "faults", ("one", "two-b", "#3")),
        ("ocl,fp64=yes", "fp64", True),
    ],
)
def test_values(text, field, value):
    assert getattr(parse(text), field) == value


def test_case_and_spaces_do_not_matter():
    assert parse(" ROCm , Memory = 256 mib,\tDEVICES=2\r\n") == parse("rocm,memory=256MiB,devices=2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuda", "no simulator profile 'cuda'. Choose from: mps, rocm, mlu, ocl"),
        (",memory=1GiB", "Choose from: mps"),
        ("mps,devices=2", "no option 'devices'. Choose from: memory, "),
        ("mps,memory=1GiB,memory=2GiB", "given twice"),
        *((f"mps,memory{bad}", "a size such as") for bad in ("", "=", "=0", "=-1", "=nan", "=9999999TiB")),
        *((f"rocm,devices={bad}", "from 1 to 16") for bad in ("0", "17", "two", "1.5", "9" * 5000)),
        ("rocm,arch=navi31", "such as gfx1030"),
        ("mps,macos=sonoma", "such as 14.5"),
        ("mps,missing=cumsum+", "operator names"),
        ("mps,corrupt=mm:slow", "such as mm:row:512"),
        ("mps,chip=A17", "such as M1"),
        ("mps,faults=", "all, known, or ids"),
        ("mlu,faults=all", "no option 'faults'"),
        ("rocm,shrink=0", "a whole number"),
        ("ocl,fp64=maybe", "0 or 1"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_what_is_right(text, message):
    with pytest.raises(SimulatorError, match=message):
        parse(text)
