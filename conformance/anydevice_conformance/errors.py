"""Imports nothing, so that the command can name a missing extra."""


class ConformanceError(Exception):
    """Its text names the cause and the next step, and is shown without a traceback."""
