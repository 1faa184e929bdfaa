"""Finding which of a file's outputs holds the class scores, and the logits before its output activation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from resrun.errors import ModelError
from resrun.graph.graph import Graph, Node
from resrun.graph.int8_ops import FLOAT, is_rounding
from resrun.graph.ops import Add, GlobalAvgPool, Op, Pool, Product, Shape, Softmax
from resrun.graph.tensor_ops import Binary, Concat, Expand, Reduce, Reshape, Slice, Take, Transpose, Unary
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.translator import Translator
from resrun.models.formats.onnx.values import Activation, Value

MOST_CLASSES = 10**6
GUARD = 1e-3  # a clip this close to 0 and 1 only keeps a logarithm finite

Bounds = tuple[float, float]

# Exporters' ways to write a sigmoid, from the result back.
_SIGMOIDS = (
    [Unary("sigmoid")],
    [Unary("power", -1), Unary("linear", 1, 1), Unary("exp"), Unary("linear", -1)],
    [Unary("linear", 1, 0.5), Unary("linear", 0.5), Unary("tanh"), Unary("linear", 0.5)],
    [Unary("linear", 0.5), Unary("linear", 1, 1), Unary("tanh"), Unary("linear", 0.5)],
)
_NOT_FOR_LOGITS = "tanh", "exp", "abs", "power", "erf"  # as the last op, these suggest no logits


class NotAClassifier(Exception):
    """The file is not an image classifier. The message says why."""


@dataclass(frozen=True)
class Scores:
    """An output and its logits. `is_altered` means that the file also rounds or clips after `activation`."""

    output: str
    shape: Shape
    logits: Activation
    activation: str = ""
    is_altered: bool = False
    is_derived: bool = False  # the file has no such activation: the logits are computed from its probabilities
    is_doubtful: bool = False  # the last ops are no known activation, so the output's meaning is unclear

    @property
    def has_own_activation(self) -> bool:
        return bool(self.activation) and not self.is_derived


def find_scores(
    t: Translator, outputs: Mapping[str, Value], batch: int, path: Path, *, is_own: bool, said: str | None
) -> Scores:
    """Choose the output that holds the scores. `is_own` marks resrun's export, and `said` is the user's --scores."""
    finder = _ScoreFinder(t, batch, is_own)
    found = [finder.of(name, y) for name, y in outputs.items() if isinstance(y, Activation) and _is_row(y, batch)]
    rows = list(filter(None, found))
    if found and not rows:
        raise NotAClassifier("it gives the best score alone, not a row of scores for each image")
    if not rows:
        given = ", ".join(f"{y.shape}{'' if y.dtype == FLOAT else f' of {y.dtype}'}" for y in outputs.values())
        raise NotAClassifier(f"its output for a batch of {batch} is {given}, not a row of scores for each image")
    # Features depend on a subset of the scores' weighted layers, and logits on the same ones as their probabilities.
    graph = Graph((), {}, t.nodes, ())
    layers = [
        {node.name for node in graph.with_outputs([row.logits.name]).nodes if isinstance(node.op, Product)}
        for row in rows
    ]
    activated = [own for row, own in zip(rows, layers, strict=True) if row.has_own_activation]
    likely = [
        row
        for row, own in zip(rows, layers, strict=True)
        if row.has_own_activation or not (own in activated or any(own < other for other in layers))
    ]
    meanings = {(row.logits.name, row.activation.removeprefix("Log")) for row in likely}
    if len(meanings) > 1:
        listed = ", ".join(shown(row.output) for row in likely[:20])
        raise NotAClassifier(
            f"any of its outputs {listed} could be the scores. Choose one, as in {path}#{shown(likely[0].output)}"
        )
    if likely[0].logits.shape[1] > MOST_CLASSES:
        raise NotAClassifier(f"its output has over {MOST_CLASSES:,} values for each image")
    return finder.with_stated_kind(likely[0], outputs[likely[0].output], said) if said else likely[0]


def _is_row(y: Activation, batch: int) -> bool:
    """Whether `y` is one vector for each image, allowing for extra axes of size 1 and for a flattened batch."""
    if len(y.shape) < 2:
        return y.dtype == FLOAT and math.prod(y.shape) % batch == 0
    return y.dtype == FLOAT and y.shape[0] == batch and max(y.shape[1:]) == math.prod(y.shape[1:])


class _ScoreFinder:
    """Traces a translated graph's outputs back through any softmax or sigmoid, to find the logits."""

    def __init__(self, t: Translator, batch: int, is_own: bool) -> None:
        self._t, self._batch, self._producers = t, batch, t.producers
        self._is_own = is_own
        self._bounds: dict[str, Bounds] = {}
        self._origins: dict[str, set[str]] = {}
        for node in () if is_own else t.nodes:
            self._origins[node.output] = self._upstream_activations(node)
            if bounds := self._bounds_of(node):
                self._bounds[node.output] = bounds

    def of(self, output: str, y: Activation) -> Scores | None:
        """Trace an output back to its logits. None if it is only the top class's score."""
        value, is_altered = y.name, False
        while (node := self._producers.get(value)) and (_rounds_or_clips(node.op) or self._only_reshapes(node)):
            value, is_altered = node.inputs["x"], is_altered or _rounds_or_clips(node.op)
        if (
            node
            and isinstance(node.op, Reduce)
            and node.op.function == "max"
            and _is_row(scores := self._t.activations[node.inputs["x"]], self._batch)
            and math.prod(scores.shape) > math.prod(y.shape)  # not the pooling of a feature map of one pixel
        ):
            return None
        activation, source = self._activation(value)
        logits: Value = self._t.activations[source] if activation else y
        origins, logged = self._origins.get(y.name, set()), self._chain_input(value, Unary("log"))
        # The logarithms of a softmax's probabilities serve as logits. Those of sigmoids do not.
        are_logits = logged in self._bounds and origins == {"Softmax"} and math.prod(y.shape) > self._batch
        p = self._t.activations[logged] if logged and not are_logits else y
        low, high = self._bounds.get(p.name, (0, math.inf))
        if is_derived := not activation and low >= -GUARD and high < math.inf:
            logits = self._log_odds(self._t.unary("linear", p, 1 / max(high, 1)))
            activation, is_altered = "Sigmoid", True
        rows = self._t.reshape(logits, (self._batch, math.prod(y.shape) // self._batch))
        assert isinstance(rows, Activation)
        is_bent = node and isinstance(node.op, Unary) and node.op.function in _NOT_FOR_LOGITS and not self._is_own
        is_doubtful = bool(origins or is_bent) and not activation and not are_logits
        return Scores(output, y.shape, rows, activation, is_altered and bool(activation), is_derived, is_doubtful)

    def with_stated_kind(self, scores: Scores, y: Value, said: str) -> Scores:
        """Apply --scores: `said` is "logits" or "probabilities". Raises ModelError if the graph contradicts it."""
        if scores.activation:
            if said != ("logits" if scores.activation == "LogSoftmax" else "probabilities"):
                kind = "made of probabilities" if scores.is_derived else f"a {scores.activation}'s"
                raise ModelError(f"its output {shown(scores.output)} is {kind}, not {said}. Leave out --scores")
            return scores
        if said == "logits":
            return replace(scores, is_doubtful=False)
        logits = self._log_odds(y)
        assert isinstance(logits, Activation)
        return Scores(scores.output, scores.shape, logits, "Sigmoid", is_altered=True, is_derived=True)

    def _upstream_activations(self, node: Node) -> set[str]:
        """The output activations that `node`'s result comes from, with no weighted layer in between."""
        if activation := "Softmax" if isinstance(node.op, Softmax) else self._activation(node.output)[0]:
            return {activation.removeprefix("Log")}
        given = [self._origins.get(value, set()) for value in node.inputs.values() if value in self._t.activations]
        is_gate = node.op == Binary("multiply") and not all(given)  # as in SiLU and attention
        return set() if is_gate or isinstance(node.op, Product) else set().union(*given)

    def _log_odds(self, y: Value) -> Value:
        """The logits whose sigmoids are `y`. That keeps the file's own probabilities, which need not sum to 1."""
        t = self._t
        p = t.unary("clip", t.reshape(y, (self._batch, math.prod(y.shape) // self._batch)), 2**-100, 1 - 2**-24)
        return t.unary("log", t.binary("divide", p, t.unary("linear", p, -1, 1)))

    def _bounds_of(self, node: Node) -> Bounds | None:
        """The range of a value computed from probabilities, such as an ensemble's mean or percentages. Else None."""
        op, given = node.op, [self._bounds.get(value) for value in node.inputs.values()]
        is_hard_sigmoid = op in (Unary("clip", 0, 1), Unary("hardsigmoid"))
        if isinstance(op, Softmax) or is_hard_sigmoid or self._activation(node.output)[0] in ("Softmax", "Sigmoid"):
            return 0, 1
        if given[0] and given[0][0] >= 0 and self._normalised_from(node.output):
            return 0, 1
        if not all(given):
            return None
        lows, highs = zip(*filter(None, given), strict=True)
        match op:
            case Unary("linear", alpha, beta):
                ends = alpha * lows[0] + beta, alpha * highs[0] + beta
                return min(ends), max(ends)
            case Add() | Binary("add") if self._picked_from(node.output):
                return 0, 1
            case Add() | Binary("add"):
                return sum(lows), sum(highs)
            case Binary("multiply") if min(lows) >= 0:
                return math.prod(lows), math.prod(highs)
            case Unary("power", alpha) if alpha > 0 and lows[0] >= 0 and highs[0] <= 1 + GUARD:
                return min(lows[0], 1) ** alpha, min(highs[0], 1) ** alpha
            case Expand() | Reshape() | Transpose() | Slice() | Take() | Concat() | GlobalAvgPool() | Pool():
                return min(lows), max(highs)
            case Reduce("mean" | "max" | "min") | Binary("maximum" | "minimum"):
                return min(lows), max(highs)
        return given[0] if _rounds_or_clips(op) else None

    def _picked_from(self, value: str) -> str:
        """The softmax output of which `value` holds some classes, or sums of them. Empty if there is none."""
        node = self._producers.get(value)
        if not node or not (node.op == Binary("add") or isinstance(node.op, Add | Reshape | Slice | Take)):
            return ""
        is_pick = isinstance(node.op, Slice | Take)
        sources = {
            x if is_pick and self._activation(x)[0] == "Softmax" else self._picked_from(x) for x in node.inputs.values()
        }
        return sources.pop() if len(sources) == 1 else ""

    def _only_reshapes(self, node: Node) -> bool:
        if isinstance(node.op, Transpose):
            return node.op.order[0] == 0 and _is_row(self._t.activations[node.output], self._batch)
        return isinstance(node.op, Reshape)

    def _activation(self, value: str) -> tuple[str, str]:
        """The output activation that computed `value`, and its input. ("", value) if there is none."""
        if value in self._t.log_softmaxes:
            return "LogSoftmax", self._t.log_softmaxes[value]
        if (logarithms := self._chain_input(value, Unary("exp"))) in self._t.log_softmaxes:
            return "Softmax", self._t.log_softmaxes[logarithms]
        for ops in _SIGMOIDS:
            if source := self._chain_input(value, *ops):
                return "Sigmoid", source
        if (probabilities := self._chain_input(value, Unary("log"))) and (source := self._softmax_input(probabilities)):
            return "LogSoftmax", source
        return ("Softmax", source) if (source := self._softmax_input(value)) else ("", value)

    def _chain_input(self, value: str, *ops: Op) -> str:
        """The input of the chain `ops`, listed last op first, that computes `value`. Empty if no such chain does."""
        for op in ops:
            node = self._producers.get(value)
            value = node.inputs["x"] if node and node.op == op else ""
        return value

    def _softmax_input(self, value: str) -> str:
        """The logits, if `value` is a softmax over all of an image's values. Otherwise empty."""
        if source := self._chain_input(value, Softmax()):
            return source if self._t.activations[value].shape[0] == self._batch else ""
        shifted = self._chain_input(self._normalised_from(value), Unary("exp"))
        if source := self._chain_input(shifted, Binary("subtract")):  # by the largest, which changes nothing
            shift = self._t.activations.get(self._producers[shifted].inputs["other"])
            return source if shift and math.prod(shift.shape) == self._batch else shifted
        return shifted

    def _normalised_from(self, value: str) -> str:
        """`x`, if `value` is x / sum(x) over each image. Otherwise empty."""
        if not (parts := self._chain_input(value, Binary("divide"))):
            return ""
        total = self._producers.get(self._producers[value].inputs["other"])
        while total and isinstance(total.op, Reshape):
            total = self._producers.get(total.inputs["x"])
        if not (total and isinstance(total.op, Reduce) and total.op.function == "sum" and total.inputs["x"] == parts):
            return ""
        return parts if math.prod(self._t.activations[total.output].shape) == self._batch else ""


def _rounds_or_clips(op: Op) -> bool:
    is_clip = isinstance(op, Unary) and op.function == "clip" and op.alpha <= GUARD and op.beta >= 1 - GUARD
    return is_clip or is_rounding(op)
