"""The error that the conformance commands raise for a wrong call or a bad file."""


class ConformanceError(Exception):
    """Its text names the cause and the next step, and is shown without a traceback."""
