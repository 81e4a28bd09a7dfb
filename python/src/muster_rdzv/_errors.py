"""The error that every integration may raise, apart from the code that takes time to import."""


class RefusedError(ValueError):
    """The cluster has answered that it will not do this: the caller lacks the permission, say, or the store is full."""
