"""The two ways in which a job can fail."""


class InputError(ValueError):
    """Something the user gave cannot be used. The message names it, the cause and the way out."""


class ComputationError(RuntimeError):
    """The input was accepted, but the work on it failed."""
