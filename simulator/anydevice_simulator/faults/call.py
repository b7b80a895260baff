"""One call of an operator, as a fault sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..native import ops

_NOT_RUN = object()


class Call:
    """The operator's arguments are attributes, under the names that its schema gives them.

    A fault may `change` them, spoil the `result`, or `answer` in the kernel's place. If it does none of these,
    the call is right.
    """

    def __init__(
        self, name: str, given: dict[str, Any], acts: Sequence[Act], kernel: Callable[[dict[str, Any]], Any]
    ) -> None:
        self.name = name
        self.given = given
        self._acts = iter(acts)
        self._kernel = kernel
        self._outcome: Any = _NOT_RUN

    def __getattr__(self, name: str) -> Any:
        try:
            return self.given[name]
        except KeyError:
            raise AttributeError(f"{self.name} has no argument {name!r}") from None

    def change(self, /, **arguments: Any) -> None:
        self.given.update(arguments)

    def answer(self, outcome: Any) -> None:
        if (out := self.given.get("out")) is not None:
            outcome = out.resize_(outcome.shape).copy_(outcome)
        self._outcome = outcome

    def run(self) -> Any:
        """What the operator returns, after the faults that have not yet seen the call. It runs only once."""
        while self._outcome is _NOT_RUN:
            if act := next(self._acts, None):
                act(self)
            else:
                self._outcome = self._kernel(self.given)
        return self._outcome

    @property
    def result(self) -> Any:
        """The same, as CPU tensors over the very memory, so that writing to them changes the outcome."""
        return tree_map_only(Tensor, ops.on_host, self.run())


Act = Callable[[Call], None]
