"""What one token asks of a simulated Mac, for a Llama of 1B's shape: in 4 bits, beside bfloat16.

Run it with HF_ANYDEVICE_SIMULATE=mps. These are counts, and no times: `hf-anydevice bench --task packed`
measures those on a real device. Exits 1 when a goal is missed.
"""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any, NamedTuple

import torch
import transformers
from counts import PythonCalls
from rich.console import Console
from rich.table import Table
from torch.utils._python_dispatch import TorchDispatchMode

from hf_anydevice.diagnose.bench import llama
from hf_anydevice.ops.schemas import tensors_in

CONTEXT = 128
MOST_BYTES = 1.15


class Counts(NamedTuple):
    weights: int
    moved: int
    launches: int
    python_calls: int


class Traffic(TorchDispatchMode):
    """A launch counts all the tensors that it takes and gives, but an embedding only the rows it gives."""

    def __init__(self, embedding: Any) -> None:
        from anydevice_simulator import shaders

        super().__init__()
        self._shaders, self._embedding = shaders.totals, embedding
        self._others = -shaders.totals["bytes"]

    @property
    def moved(self) -> int:
        return self._others + self._shaders["bytes"]

    def __enter__(self) -> Traffic:
        before = []

        def count_rows_alone(_: Any, __: Any, rows: torch.Tensor) -> None:
            self._others += before.pop() - self.moved + 2 * rows.nbytes

        self._hooks = [
            self._embedding.register_forward_pre_hook(lambda *_: before.append(self.moved)),
            self._embedding.register_forward_hook(count_rows_alone),
        ]
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        super().__exit__(*error)

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = operator(*arguments, **options or {})
        if not (operator.is_view or "empty" in operator.name() or "view" in operator.name()):
            self._others += sum(tensor.nbytes for tensor in tensors_in((arguments, options, result)))
        return result


@torch.no_grad()
def count(sizes: dict[str, int], is_packed: bool) -> Counts:
    from anydevice_simulator.native import ops

    device = torch.device("mps")
    model = llama.build(sizes, device, torch.bfloat16, is_packed)
    config, cache = model.config, transformers.DynamicCache()
    earlier = torch.zeros(1, config.num_key_value_heads, CONTEXT, config.head_dim, dtype=torch.bfloat16)
    for layer in range(config.num_hidden_layers):
        cache.update(earlier.to(device), earlier.to(device), layer)
    last = torch.ones(1, 1, dtype=torch.int64, device=device)

    def token() -> None:
        model(last, cache=cache).logits.argmax(-1)

    token()  # with the kernels' trials
    with Traffic(model.get_input_embeddings()) as traffic:
        token()
    moved, launches, calls = traffic.moved, ops.launches(), PythonCalls()
    with calls:
        token()
    return Counts(llama.weight_bytes(model), moved, ops.launches() - launches, *calls.totals().values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=llama.LLAMA_1B["num_hidden_layers"])
    sizes = llama.LLAMA_1B | {"num_hidden_layers": parser.parse_args().layers}
    if not os.environ.get("HF_ANYDEVICE_SIMULATE", "").strip().lower().startswith("mps"):
        parser.error("only the simulator counts launches: set HF_ANYDEVICE_SIMULATE=mps")
    os.environ.setdefault("HF_ANYDEVICE_KERNELS", "1")  # a simulated kernel would lose its race
    packed, whole = count(sizes, is_packed=True), count(sizes, is_packed=False)
    table = Table("A token (simulated mps)", "Weights, MB", "Moved, MB", "Ratio", "Launches", "Python calls")
    for name, one in (("4 bits", packed), ("bfloat16", whole)):
        megabytes = f"{one.weights / 1e6:,.0f}", f"{one.moved / 1e6:,.0f}"
        table.add_row(name, *megabytes, f"{one.moved / one.weights:.3f}", *map(str, one[2:]))
    table.add_row("Goal for 4 bits", "", "", f"at most {MOST_BYTES}", "at most bfloat16's")
    Console(width=120).print(table)
    return int(packed.moved > MOST_BYTES * packed.weights or packed.launches > whole.launches)


if __name__ == "__main__":
    sys.exit(main())
