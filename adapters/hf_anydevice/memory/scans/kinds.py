"""What must be known of a scan to run it in pieces: the names of its parameters, and what it keeps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Arguments = Mapping[str, Any]

# The convolution before a scan and the norm after it keep about this many floats for each of its outputs.
_AROUND = 7


class Scan(NamedTuple):
    # The tensors of shape (batch, tokens, ...). The first has the shape of the output.
    streams: tuple[str, ...]
    # The tensors that all tokens share.
    shared: tuple[str, ...]
    # The state to start from, and the switch that asks for the last state.
    state: str
    wants_state: str
    # Whether the result is a pair, with None in it, also when no state is asked for.
    always_a_pair: bool
    # The floats that the code in plain torch keeps for each token and head.
    floats: Callable[[Arguments], int]

    @property
    def parameters(self) -> set[str]:
        return {*self.streams, *self.shared, self.state, self.wants_state, "chunk_size"}

    def kept_bytes(self, arguments: Arguments) -> int:
        """What the whole layer would keep for the backward pass."""
        batch, tokens, heads, width = arguments[self.streams[0]].shape
        padded = tokens + -tokens % arguments["chunk_size"]
        return 4 * batch * heads * (padded * self.floats(arguments) + tokens * width * _AROUND)


def _delta_rule(arguments: Arguments) -> int:
    key, value, chunk = arguments["key"].shape[-1], arguments["value"].shape[-1], arguments["chunk_size"]
    return 8 * key + 3 * value + 5 * chunk + key * value // chunk


def _delta_rule_by_rows(arguments: Arguments) -> int:
    """It inverts a chunk's matrix row by row, and keeps a copy of all the rows above each."""
    return _delta_rule(arguments) + arguments["chunk_size"] ** 2 // 3


def _kimi_delta_rule(arguments: Arguments) -> int:
    """Each channel has a decay of its own, so there is a table for each."""
    return _delta_rule_by_rows(arguments) + 3 * arguments["chunk_size"] * arguments["key"].shape[-1]


def _mamba2(arguments: Arguments) -> int:
    width, state = arguments["hidden_states"].shape[-1], arguments["B"].shape[-1]
    return 5 * width + 5 * state + 3 * arguments["chunk_size"]


DELTA_RULE = Scan(
    streams=("value", "query", "key", "g", "beta"),
    shared=(),
    state="initial_state",
    wants_state="output_final_state",
    always_a_pair=True,
    floats=_delta_rule,
)
DELTA_RULE_BY_ROWS = DELTA_RULE._replace(floats=_delta_rule_by_rows)
KIMI_DELTA_RULE = DELTA_RULE._replace(floats=_kimi_delta_rule)
MAMBA2 = Scan(
    streams=("hidden_states", "dt", "B", "C"),
    shared=("A", "D", "dt_bias"),
    state="initial_states",
    wants_state="return_final_states",
    always_a_pair=False,
    floats=_mamba2,
)
