"""The error that the conformance commands raise for a wrong call or a bad file."""

from hf_anydevice._messages import UsageError


class ConformanceError(UsageError):
    """Its text names the cause and the next step, and is shown without a traceback."""
