"""The simulator's one exception."""


class SimulatorError(Exception):
    """The simulator cannot start. The message names the cause and the next step."""

    def __init__(self, message: str, needs: tuple[str, ...] = ()) -> None:
        """`needs` are the packages to install, for whoever shows the message to say how."""
        super().__init__(message)
        self.needs = needs
