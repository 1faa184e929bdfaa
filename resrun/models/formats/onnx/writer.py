"""Writing a graph's float ops as ONNX nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import helper

from resrun.data.images.preprocessing import LUMA, Preprocessing
from resrun.errors import ModelError
from resrun.graph import layer_ops, ops, tensor_ops
from resrun.graph.flattened import is_flat
from resrun.graph.graph import Graph, Node
from resrun.models.formats.onnx.translator import TO_FIRST, TO_LAST

OPSET = 17  # old enough for most runtimes
DILATED_AVERAGE_OPSET = 19
END = np.iinfo(np.int64).max

_PLAIN = {
    "abs": "Abs",
    "exp": "Exp",
    "log": "Log",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "erf": "Erf",
    "hardswish": "HardSwish",
}
_BINARY = dict(zip(tensor_ops.BINARY, ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min"), strict=True))


def window_attributes(window: ops.Window) -> dict[str, Any]:
    attributes: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride}
    attributes |= {"auto_pad": f"SAME_{window.same.upper()}"} if window.same else {"pads": window.padding}
    attributes |= {"dilations": window.dilation} if window.dilation != (1, 1) else {}
    return attributes | ({"ceil_mode": 1} if window.ceil else {})


class Writer:
    """Collects nodes, and the constants that they read besides the graph's parameters."""

    def __init__(self, graph: Graph) -> None:
        dilates = any(isinstance(node.op, ops.AvgPool) and node.op.window.dilation != (1, 1) for node in graph.nodes)
        self.opset = DILATED_AVERAGE_OPSET if dilates else OPSET
        self._parameters, self._layers = graph.parameters, graph.producers
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}

    def write(self, node: Node) -> None:
        self._name = node.name
        self._op(node)
        self.nodes[-1].name, self.nodes[-1].output[0] = node.name, node.output

    def write_normalisation(self, pixels: str, x: str, preprocessing: Preprocessing) -> None:
        """From uint8 RGB in NHWC to the network's input. A 1x1 convolution also orders the channels, or makes grey."""
        self._name = pixels
        mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)
        order = slice(None, None, -1 if preprocessing.bgr else 1)
        mix = (np.eye(3) if len(mean) == 3 else np.array([LUMA])) / (255 * std[:, None])
        planes = self._add("Cast", self._add("Transpose", pixels, perm=TO_FIRST), to=onnx.TensorProto.FLOAT)
        operands = mix[order, :, None, None], (-mean / std)[order]
        self._add("Conv", planes, *(self._constant(each, np.float32) for each in operands))
        self.nodes[-1].output[0] = x

    def _op(self, node: Node) -> None:
        (self._tensor_op if isinstance(node.op, tensor_ops.TensorOp) else self._layer)(node)

    def _add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._name}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: ArrayLike, dtype: Callable[..., Any] = np.int64) -> str:
        self.constants[name := f"{self._name}/{len(self.constants)}"] = np.asarray(dtype(value))
        return name

    def _real(self, value: float) -> str:
        return self._constant(value, np.float32)

    def _layer(self, node: Node) -> None:
        roles = "x", "other", "weight", "bias", "mean", "variance"
        inputs = [node.inputs[role] for role in roles if role in node.inputs]
        match op := node.op:
            case ops.Conv():
                if len(self._parameters.get(inputs[1], ())) == 2:
                    inputs[1] = self._reshaped(inputs[1], *self._parameters[inputs[1]], 1, 1)
                self._add("Conv", *inputs, group=op.groups, **window_attributes(op.window))
            case ops.ConvTranspose():
                self._add(
                    "ConvTranspose",
                    *inputs,
                    group=op.groups,
                    output_padding=op.output_padding,
                    **window_attributes(op.window),
                )
            case ops.Dense():
                inputs[1] = self._add("Flatten", inputs[1]) if op.as_filters else inputs[1]
                self._add("Gemm", *inputs, transB=1)
            case ops.BatchNorm():
                self._add("BatchNormalization", *inputs, epsilon=op.eps, momentum=1.0 - op.momentum)
            case ops.MaxPool():
                self._add("MaxPool", *inputs, **window_attributes(op.window))
            case ops.AvgPool():
                self._add(
                    "AveragePool", *inputs, count_include_pad=int(op.count_padding), **window_attributes(op.window)
                )
            case ops.GlobalAvgPool():
                self._add("Flatten", self._add("GlobalAveragePool", *inputs))
            case layer_ops.Gate():
                self._add("Mul", *inputs, self._reshaped(node.inputs["scale"], 0, 0, 1, 1))
            case layer_ops.GroupNorm():
                self._group_norm(op, *inputs)
            case layer_ops.LayerNorm() if not is_flat(inputs[0], self._layers):
                pixels = self._add("Transpose", inputs[0], perm=TO_LAST)
                y = self._add("LayerNormalization", pixels, *inputs[1:], epsilon=op.eps)
                self._add("Transpose", y, perm=TO_FIRST)
            case layer_ops.LayerNorm():
                self._add("LayerNormalization", *inputs, epsilon=op.eps)
            case layer_ops.LayerScale():
                x, weight = inputs
                self._add(
                    "Mul", x, self._reshaped(weight, -1) if is_flat(x, self._layers) else self._per_channel(weight)
                )
            case layer_ops.GlobalResponseNorm():
                self._response_norm(op, *inputs)
            case layer_ops.ChannelConv():
                reach = self._parameters[inputs[1]][-1] // 2
                self._add(
                    "Flatten", self._add("Conv", self._reshaped(inputs[0], 0, 1, -1), inputs[1], pads=[reach] * 2)
                )
            case layer_ops.Standardise():
                centred = self._add("Sub", *inputs, self._reduced("mean", inputs[0], (1, 2, 3)))
                variance = self._reduced("mean", self._add("Mul", centred, centred), (1, 2, 3))
                self._add("Div", centred, self._add("Sqrt", self._add("Add", variance, self._real(op.eps))))
            case layer_ops.Dropout():
                self._add("Identity", *inputs)
            case ops.Relu() | ops.Add() | ops.Softmax():
                self._add(type(op).__name__, *inputs)
            case _:
                raise ModelError(f"layer {node.name} is a {type(op).__name__}, which has no ONNX form")

    def _reshaped(self, x: str, *sizes: int) -> str:
        return self._add("Reshape", x, self._constant(sizes))

    def _per_channel(self, vector: str) -> str:
        return self._reshaped(vector, -1, 1, 1)

    def _reduced(self, function: str, x: str, axes: tuple[int, ...]) -> str:
        if function == "sum" or self.opset >= 18:
            return self._add(f"Reduce{function.title()}", x, self._constant(axes))
        return self._add(f"Reduce{function.title()}", x, axes=axes)

    def _group_norm(self, op: layer_ops.GroupNorm, x: str, weight: str, bias: str) -> None:
        """GroupNorm through InstanceNormalization, as PyTorch exports it: most runtimes lack ONNX's own op."""
        ones, zeros = (self._constant([value] * op.groups, np.float32) for value in (1, 0))
        groups = self._add("InstanceNormalization", self._reshaped(x, 0, op.groups, -1), ones, zeros, epsilon=op.eps)
        y = self._add("Mul", self._add("Reshape", groups, self._add("Shape", x)), self._per_channel(weight))
        self._add("Add", y, self._per_channel(bias))

    def _response_norm(self, op: layer_ops.GlobalResponseNorm, x: str, weight: str, bias: str) -> None:
        norms = self._reduced("L2", x, (2, 3))
        shares = self._add("Div", norms, self._add("Add", self._reduced("mean", norms, (1,)), self._real(op.eps)))
        y = self._add("Mul", self._add("Mul", x, shares), self._per_channel(weight))
        self._add("Add", x, self._add("Add", y, self._per_channel(bias)))

    def _tensor_op(self, node: Node) -> None:
        x = node.inputs.get("x", "")
        match op := node.op:
            case tensor_ops.Unary():
                self._unary(op, x)
            case tensor_ops.Binary():
                self._add(_BINARY[op.function], x, node.inputs["other"])
            case tensor_ops.Reduce() if not op.axes:
                self._add("Identity", x)
            case tensor_ops.Reduce():
                self._reduced(op.function, x, op.axes)
            case tensor_ops.FLATTEN:
                self._add("Flatten", x)
            case tensor_ops.Reshape() | tensor_ops.Expand():
                self._add(type(op).__name__, x, self._constant(op.sizes))
            case tensor_ops.Transpose():
                self._add("Transpose", x, perm=op.order)
            case tensor_ops.Slice():
                first, last = (0, END) if op.step > 0 else (END, -END)
                bounds = first if op.start is None else op.start, last if op.stop is None else op.stop
                self._add("Slice", x, *(self._constant([each]) for each in (*bounds, op.axis, op.step)))
            case tensor_ops.Take():
                self._add("Gather", x, self._constant(op.indices), axis=op.axis)
            case tensor_ops.Concat():
                self._add("Concat", *(node.inputs[role] for role in op.roles(len(node.inputs))), axis=op.axis)
            case tensor_ops.Pad():
                self._add("Pad", x, self._constant(op.before + op.after), self._real(op.value))

    def _unary(self, op: tensor_ops.Unary, x: str) -> None:
        match op.function:
            case "linear":
                self._add("Add", self._add("Mul", x, self._real(op.alpha)), self._real(op.beta))
            case "power":
                self._add("Pow", x, self._real(op.alpha))
            case "leaky_relu":
                self._add("LeakyRelu", x, alpha=float(op.alpha))
            case "round":
                grid = self._real(op.alpha), self._constant(-op.beta, np.uint8)
                self._add("DequantizeLinear", self._add("QuantizeLinear", x, *grid), *grid)
            case "silu":
                self._add("Mul", x, self._add("Sigmoid", x))
            case "hardsigmoid":
                self._add("HardSigmoid", x, alpha=1 / 6)
            case "gelu":
                share = self._add("Add", self._add("Erf", self._add("Div", x, self._real(2**0.5))), self._real(1))
                self._add("Mul", self._add("Mul", x, share), self._real(0.5))
            case "clip":
                self._add("Clip", x, self._real(op.alpha), self._real(op.beta))
            case _:
                self._add(_PLAIN[op.function], x)
