"""Python integrations of muster.

Importing this package imports no framework: each integration has its own module. Start at
``muster_rdzv.areal`` or ``muster_rdzv.worker``; torchrun finds its back end by itself.
"""

from muster_rdzv._binary import BinaryNotFoundError
from muster_rdzv._errors import RefusedError
from muster_rdzv._tls import TLS

__all__ = ["TLS", "BinaryNotFoundError", "RefusedError"]
