"""Python integrations of muster.

Importing this package imports no framework: each integration has its own module.
"""

from muster_rdzv._binary import BinaryNotFoundError, find_binary

__all__ = ["BinaryNotFoundError", "find_binary"]
