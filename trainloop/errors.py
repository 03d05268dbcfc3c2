"""The error that every package raises for a mistake the caller can mend."""


class InputError(ValueError):
    """A network, data set, file or setting cannot be used. The message names the cause."""
