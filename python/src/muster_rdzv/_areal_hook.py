"""Importing this makes AReaL use muster, from the moment it imports its ``name_resolve``.

``muster_rdzv_areal.pth`` imports it as Python starts, if ``MUSTER_AREAL=1``. So it must stay light.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

_TARGET = "areal.utils.name_resolve"


class _Finder:
    """Lets the other finders find the module, and patches it once it has run."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _TARGET:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _TARGET:  # a loader may serve other modules too
                from muster_rdzv.areal import _patch

                _patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())
