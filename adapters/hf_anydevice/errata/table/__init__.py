"""The table of errata, in a file for each subject. Where two rows meet one call, the earlier comes first."""

from . import (
    arithmetic,
    attention,
    convolutions,
    copies,
    indexing,
    linear,
    norms,
    plugins,
    products,
    quantized,
    random,
    reductions,
    resampling,
    training,
)

_SUBJECTS = (
    *(arithmetic, copies, indexing, reductions, random, products, linear, convolutions, norms, resampling),
    *(attention, training, quantized, plugins),
)
ERRATA = [erratum for subject in _SUBJECTS for erratum in subject.ERRATA]
