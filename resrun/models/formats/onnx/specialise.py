"""From an ONNX file and the shapes of its inputs to a graph."""

from collections import ChainMap, Counter
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from resrun.errors import ModelError, ShapeError
from resrun.graph.graph import Graph
from resrun.graph.int8_ops import FLOAT
from resrun.graph.ops import Shape
from resrun.models.formats.onnx.allowance import Allowance
from resrun.models.formats.onnx.file import Body, OnnxFile, OnnxNode
from resrun.models.formats.onnx.idioms import LAST_OPS, recognised
from resrun.models.formats.onnx.integer_layers import with_integer_layers
from resrun.models.formats.onnx.integer_values import as_integers, as_numbers, translated
from resrun.models.formats.onnx.merging import merged
from resrun.models.formats.onnx.names import shown
from resrun.models.formats.onnx.rules import RULES
from resrun.models.formats.onnx.translator import TO_LAST, Translator
from resrun.models.formats.onnx.values import Activation, Constant, Value, checked_shape

MOST_LISTED = 100


@dataclass(frozen=True)
class Specialised:
    """A graph for fixed input shapes. `inputs` and `outputs` use the file's names; an output may be a constant."""

    graph: Graph
    constants: Mapping[str, Constant]
    inputs: Mapping[str, Activation]
    outputs: Mapping[str, Value]


def known_inputs(file: OnnxFile) -> set[str]:
    """The inputs whose values, and not only their shapes, decide the graph."""
    floats = {
        value
        for layer in file.body.every_layer()
        for place, value in enumerate(layer.inputs)
        if place in RULES[layer.op].known
    }
    return {name for name, entry in file.inputs.items() if entry.dtype != FLOAT or name in floats}


def _unknown_ops(body: Body) -> Counter[str]:
    unknown: Counter[str] = Counter()
    for layer in body.every_layer():
        if layer.op not in RULES:
            unknown[shown(layer.op)] += 1
        else:
            extra = layer.attributes.keys() - RULES[layer.op].attributes
            unknown.update(f"{layer.op} with {shown(name)}" for name in extra)
    return unknown


def require_known_ops(file: OnnxFile) -> None:
    if unknown := _unknown_ops(file.body):
        listed = [op if count == 1 else f"{op} ({count} times)" for op, count in sorted(unknown.items())]
        more = f" and {len(listed) - MOST_LISTED} more" if len(listed) > MOST_LISTED else ""
        usable = (name for name in file.body.outputs[:MOST_LISTED] if not _unknown_ops(file.body.only([name])))
        if name := next(usable, None):
            more += f". Not every output needs them: choose one, as in {file.path}#{shown(name)}"
        raise ModelError(f"it has ops that resrun does not support: {', '.join(listed[:MOST_LISTED])}{more}")


class Translation:
    """A file's layers for these inputs: the shape of each float one, and the value of each other one.

    Raises ShapeError where the shapes do not fit a layer, and ModelError where nothing would.
    With `channels_last` the graph takes (N, C, H, W), for a file that takes (N, H, W, C). If an integer input is
    given as a shape, as a classifier's pixels are, the graph takes the same numbers as floats.
    """

    def __init__(
        self,
        file: OnnxFile,
        inputs: Mapping[str, Shape | Constant],
        allowance: Allowance,
        *,
        of_images: bool = False,
        channels_last: bool = False,
    ) -> None:
        sizes = [entry.sizes or ("?",) * 3 for entry in file.inputs.values()]
        fixed = all(isinstance(size, int) for shape in sizes for size in shape[2:])
        self.translator = Translator(file.opset, allowance, fixed=fixed, of_images=of_images)
        values: dict[str, Value] = {
            name: given if isinstance(given, Constant) else Activation(self.translator.names.new(name), given)
            for name, given in inputs.items()
        }
        self._inputs = {name: value for name, value in values.items() if isinstance(value, Activation)}
        for name, value in self._inputs.items():
            checked_shape(self.translator.noted(value).shape)
            self.translator.layer = OnnxNode(value.name, "Transpose", (), (), {})
            x = self.translator.transpose(value, TO_LAST) if channels_last else value
            values[name] = x if file.inputs[name].dtype == FLOAT else as_integers(x, file.inputs[name].dtype)
        with np.errstate(all="ignore"):  # NaN flows on, as it does at run time
            self.outputs = dict(
                zip(file.body.outputs, map(self._as_output, self._translate_body(file.body, values)), strict=True)
            )

    def _as_output(self, y: Value) -> Value:
        """`y` as a graph output: a quantized activation becomes its stored integers, and the rest stay as they are."""
        return (
            as_integers(as_numbers(self.translator, y), y.dtype) if isinstance(y, Activation) and y.quantization else y
        )

    def _translate_body(self, body: Body, outer: MutableMapping[str, Value]) -> list[Value]:
        values = ChainMap[str, Value](dict(body.constants), outer)
        for layer in body.layers:
            results = self._translate_layer(layer, values)
            values.update(zip(layer.outputs, results, strict=False))
            for index, name in enumerate(layer.outputs[len(results) :], len(results)):
                if name and (name in body.outputs or any(name in later.reads for later in body.layers)):
                    raise ModelError(f"layer {layer.name} ({layer.op}): resrun does not compute its output {index + 1}")
        return [values[name] for name in body.outputs]

    def _translate_layer(self, layer: OnnxNode, values: MutableMapping[str, Value]) -> Sequence[Value]:
        self.translator.layer, where = layer, f"layer {layer.name} ({layer.op})"
        given = ((name, values[name] if name else None) for name in layer.inputs)
        inputs = [value.named(name) if isinstance(value, Constant) else value for name, value in given]
        try:
            rule, t = RULES[layer.op], self.translator
            if rule.takes_integers:
                result = rule.translate(t, *inputs, **layer.attributes)
            else:
                result = translated(t, rule.translate, inputs, layer.attributes)
            results = [result] if isinstance(result, Activation | Constant) else result
            if not isinstance(results, Body) and not all(isinstance(r, Activation | Constant) for r in results):
                raise TypeError("a result is not a tensor")
            if layer.op in LAST_OPS and not isinstance(results, Body):
                results = [recognised(t, y) for y in results]
        except (ModelError, ShapeError) as error:
            raise type(error)(f"{where}: {shown(error, 1000)}") from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # The rules trust the number of their inputs and the types of their attributes.
            raise ModelError(f"{where} has inputs or attributes that make no sense: {shown(error, 200)}") from None
        return self._translate_body(results, values) if isinstance(results, Body) else results

    def finish(self, outputs: Mapping[str, Value]) -> Specialised:
        """Prune to the nodes that compute `outputs`, merge what can be, and move quantized layers to int8."""
        t, sources = self.translator, {value.name: value.shape for value in self._inputs.values()}
        wanted = {value.name: None for value in outputs.values() if isinstance(value, Activation)}
        computed = tuple(name for name in wanted if name not in sources)
        sizes = {name: constant.shape for name, constant in t.parameters.items()}
        graph = Graph(tuple(sources), sizes, t.nodes, ()).with_outputs(computed)
        constants = dict(t.parameters)
        graph = merged(graph, graph.shapes(sources), constants, t.names)
        graph = with_integer_layers(graph, graph.shapes(sources), constants, t.names)
        renamed = dict(zip(computed, graph.outputs, strict=True))
        return Specialised(
            replace(graph, inputs=tuple(name for name in sources if name in graph.consumers)),
            {name: constants[name] for name in graph.parameters},
            self._inputs,
            {
                name: Activation(renamed.get(v.name, v.name), v.shape, quantization=v.quantization)
                if isinstance(v, Activation)
                else v
                for name, v in outputs.items()
            },
        )


def specialise(file: OnnxFile, inputs: Mapping[str, Shape | Constant], allowance: Allowance) -> Specialised:
    translation = Translation(file, inputs, allowance)
    return translation.finish(translation.outputs)
