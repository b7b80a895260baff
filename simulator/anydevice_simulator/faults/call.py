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

    A fault may `change` them, spoil the `result`, `skip` the kernel or `answer` in its place. If it does none
    of these, the call is right.
    """

    def __init__(
        self,
        name: str,
        given: dict[str, Any],
        acts: Sequence[Act],
        kernel: Callable[[dict[str, Any]], Any],
        written: Sequence[str],
        shrink: int,
    ) -> None:
        self.name = name
        self.given = given
        self.written = written  # the names of the arguments that the operator writes to
        self._shrink = shrink
        self._acts = iter(acts)
        self._kernel = kernel
        self._outcome: Any = _NOT_RUN

    def __getattr__(self, name: str) -> Any:
        try:
            return self.given[name]
        except KeyError:
            raise AttributeError(f"{self.name} has no argument {name!r}") from None

    @property
    def target(self) -> Any:
        """What an in-place or `out=` form writes to, or else None."""
        return self.given[self.written[0]] if self.written else None

    def limit(self, size: int) -> int:
        """A size that takes much memory to reach, as the option `shrink` scales it."""
        return max(1, size // self._shrink)

    def change(self, /, **arguments: Any) -> None:
        self.given.update(arguments)

    def answer(self, outcome: Any) -> None:
        """Takes a tensor or a tuple of them, which go into the targets if the call has any."""
        if self.written:
            parts = outcome if isinstance(outcome, tuple) else (outcome,)
            targets = tuple(self.given[name] for name in self.written)
            for target, part in zip(targets, parts, strict=True):
                target.resize_(part.shape).copy_(part)
            outcome = targets if isinstance(outcome, tuple) else targets[0]
        self._outcome = outcome

    def skip(self) -> None:
        """Leaves the target as it was."""
        self._outcome = self.target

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
        outcome = self.run()
        if isinstance(outcome, Tensor):
            return ops.on_host(outcome)
        return tree_map_only(Tensor, ops.on_host, outcome)


Act = Callable[[Call], None]
