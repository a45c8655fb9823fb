"""The errors that the engine raises to its callers."""


class ModelError(Exception):
    """A model cannot be found, read or run with the given settings."""


class TooLateError(Exception):
    """A request is refused, because its first token would miss the latency target by `seconds`."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"the first token would be {seconds:.1f} s late")
        self.seconds = seconds


class NoRoomError(Exception):
    """A request is refused, because the blocks that it would have retained do not fit."""


class InvalidRequestError(ValueError):
    """A request that the model cannot serve. `param` names the field at fault."""

    def __init__(self, message: str, *, param: str) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and its reply, is longer than the model's context."""
