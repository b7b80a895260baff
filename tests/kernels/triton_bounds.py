"""Makes Triton's interpreter check each access: by itself it reads and writes whatever an address holds."""

from collections import defaultdict

import numpy
from triton.runtime import interpreter


class OutOfBounds(Exception):
    pass


class Watch:
    """A load must be aligned and lie within one of the launch's tensors, and a store within the first."""

    def __init__(self, monkeypatch):
        # If set, only this many programs run, from the end of the grid's first axis.
        self.last_programs = None
        self.launches = 0
        builder, executor = interpreter.InterpreterBuilder, interpreter.GridExecutor
        launch, load, store = executor.__call__, builder.create_masked_load, builder.create_masked_store
        patch_language, patched = interpreter._patch_lang, set()

        def watched_launch(running, *arguments, **options):
            tensors = [one for one in arguments if hasattr(one, "data_ptr")]
            self._spans = [(one.data_ptr(), one.data_ptr() + one.nbytes) for one in tensors]
            self._loaded, self._stored, self.launches = defaultdict(list), [], self.launches + 1
            self._skipped = running.grid[0] - (self.last_programs or running.grid[0])
            running.grid = (running.grid[0] - self._skipped, *running.grid[1:])
            patched.clear()
            launch(running, *arguments, **options)
            written = numpy.concatenate(self._stored)
            assert len(numpy.unique(written)) == len(written), "two threads write one result"
            assert self._skipped or len(written) == tensors[0].numel(), "a result is never written"

        def watched_load(building, pointers, mask, *rest):
            start, addresses, size = self._within(self._spans, pointers, mask)
            self._loaded[start].append((addresses, size))
            return load(building, pointers, mask, *rest)

        def watched_store(building, pointers, values, mask, *rest):
            self._stored.append(self._within(self._spans[:1], pointers, mask)[1])
            return store(building, pointers, values, mask, *rest)

        def choose_program(building, x, y, z):
            building.grid_idx = x + self._skipped, y, z

        def patch_once(function):
            """The interpreter would do it anew for each call of a helper, which takes most of its time."""
            if function.__module__ in patched:
                return None
            patched.add(function.__module__)
            return patch_language(function)

        monkeypatch.setattr(executor, "__call__", watched_launch)
        monkeypatch.setattr(builder, "create_masked_load", watched_load)
        monkeypatch.setattr(builder, "create_masked_store", watched_store)
        monkeypatch.setattr(builder, "set_grid_idx", choose_program)
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)

    def loads_of_each_byte(self, tensor):
        """In the last launch."""
        counts = numpy.zeros(tensor.nbytes, int)
        for addresses, size in self._loaded[tensor.data_ptr()]:
            numpy.add.at(counts, (addresses - tensor.data_ptr())[:, None] + numpy.arange(size), 1)
        return counts

    @staticmethod
    def _within(spans, pointers, mask):
        addresses = pointers.data[numpy.broadcast_to(mask.data, pointers.data.shape)].astype(numpy.int64)
        size = pointers.get_element_ty().primitive_bitwidth // 8
        if (addresses % size).any():
            raise OutOfBounds(f"an access of {size} bytes is not aligned")
        for start, stop in spans:
            if ((start <= addresses) & (addresses + size <= stop)).all():
                return start, addresses, size
        raise OutOfBounds(f"an access of {size} bytes is outside of the launch's tensors")
