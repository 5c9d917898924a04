"""UnsupportedError: tells what we cannot run from what is damaged."""


class UnsupportedError(ValueError):
    """A sound checkpoint asks for something that we do not have. Another runtime may."""
