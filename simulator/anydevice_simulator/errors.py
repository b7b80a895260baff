"""The simulator's one exception."""


class SimulatorError(Exception):
    """The simulator cannot start. The message names the cause and the next step."""
