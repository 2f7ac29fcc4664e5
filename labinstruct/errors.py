"""The errors that users are meant to read."""


class InputError(ValueError):
    """A file, flag or argument is wrong. The message names it and says what to do."""


class RunStopped(RuntimeError):
    """Going on would give wrong numbers or waste compute. What was saved is intact."""
