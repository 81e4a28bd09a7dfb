"""Python integrations of muster.

Importing this package imports no framework: each integration has its own module.
"""

from muster_rdzv._binary import BinaryNotFoundError, find_binary
from muster_rdzv._tls import TLS

__all__ = ["TLS", "BinaryNotFoundError", "find_binary"]
