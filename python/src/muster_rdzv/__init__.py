"""Python integrations of muster. They drive the ``muster`` program.

Importing this package imports no framework: each integration has its own module.
"""

from muster_rdzv._binary import BinaryNotFoundError, find_binary

__all__ = ["BinaryNotFoundError", "find_binary"]
