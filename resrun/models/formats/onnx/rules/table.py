"""The ops that can be imported.

A rule takes the translator, then the node's inputs in order, then its attributes by their ONNX names. So one
parameter serves where an attribute became an input, and an attribute that the rule does not name is refused.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from resrun.models.formats.onnx.file import Body
from resrun.models.formats.onnx.values import Value

Translate = Callable[..., Value | Sequence[Value] | Body]
F = TypeVar("F", bound=Translate)


@dataclass(frozen=True)
class Rule:
    translate: Translate  # gives the outputs, or a branch to translate in the node's place
    attributes: frozenset[str]
    constant: bool  # it works only on values that are known at import
    takes_integers: bool  # it handles quantized inputs itself
    known: tuple[int, ...]  # the float inputs that it needs at import, even where the caller of a run gives them


RULES: dict[str, Rule] = {}


def rule(
    *ops: str,
    constant: bool = False,
    takes_integers: bool = False,
    known: tuple[int, ...] = (),
    like: Translate | None = None,
) -> Callable[[F], F]:
    """Register a function as the rule for `ops`. `like` names another rule whose attributes it also accepts."""

    def register(function: F) -> F:
        attributes = frozenset(
            name for each in (function, like or function) for name in list(inspect.signature(each).parameters)[1:]
        )
        RULES.update(dict.fromkeys(ops, Rule(function, attributes, constant, takes_integers, known)))
        return function

    return register
