"""The package's public names are promised: public.txt may gain lines, and must lose none."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator
from pathlib import Path

import muster_rdzv


def _parameters(function: Callable[..., object]) -> str:
    """Leave out the annotations, which may be spelt anew without harm to a caller."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=inspect.Parameter.empty) for each in parameters]))


def _describe(name: str, thing: Callable[..., object]) -> Iterator[str]:
    assert thing.__doc__, f"{name} has no docstring"
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield f"{name} derives from {thing.__bases__[0].__name__}"
        return
    yield name + _parameters(thing)
    for member, method in inspect.getmembers(thing, inspect.isroutine):
        if not member.startswith("_"):
            yield from _describe(f"{name}.{member}", method)


def _public_names() -> Iterator[str]:
    below = [each.name for each in pkgutil.iter_modules(muster_rdzv.__path__) if not each.name.startswith("_")]
    for module in [muster_rdzv, *(importlib.import_module(f"muster_rdzv.{name}") for name in below)]:
        for name in module.__all__:
            yield from _describe(f"{module.__name__}.{name}", getattr(module, name))


def test_the_public_names_are_as_promised() -> None:
    assert sorted(_public_names()) == Path(__file__).with_name("public.txt").read_text().splitlines()
