"""The error that every integration may raise, in a module of its own so that it is quick to import."""


class RefusedError(ValueError):
    """The cluster refused the call, for example because permission is denied or the store is full."""
