"""ONNX files small enough to write in every test."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

ZOO = {
    path.stem.removeprefix("light_"): path for path in Path(onnx.__file__).parent.glob("backend/test/data/light/*.onnx")
}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def model_of(nodes, inputs, outputs="y", constants=None, opset=19, dtype=TensorProto.FLOAT):
    """`inputs` maps names to shapes. A constant that is a list holds int64."""
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def saved(model, path, **how):
    onnx.save(model, path, **how)
    return path


def reference(model, **inputs):
    return dict(
        zip([entry.name for entry in model.graph.output], ReferenceEvaluator(model).run(None, inputs), strict=True)
    )


def small_classifier(shape=(1, 3, 16, 16), ending=(), opset=19, dtype=np.float32):
    """One residual block and a head of three classes. The logits are `scores`, and `ending` leads on to `y`."""
    nodes = [
        node("Conv", "x stem.weight", "a", pads=[1, 1, 1, 1], strides=[2, 2]),
        node("BatchNormalization", "a bn.weight bn.bias bn.mean bn.var", "b"),
        node("Relu", "b", "c"),
        node("Conv", "c layer1.0.conv1.weight shift", "d", auto_pad="SAME_UPPER"),
        node("Add", "d c", "e"),
        node("Relu", "e", "f"),
        node("GlobalAveragePool", "f", "g"),
        node("Reshape", "g rows", "h"),
        node("Gemm", "h fc.weight fc.bias", "scores", transB=1),
        *(ending or [node("Identity", "scores", "y")]),
    ]
    floats = {
        "stem.weight": noise(16, shape[1], 3, 3) / 5,
        "bn.weight": 1 + noise(16) / 10,
        "bn.bias": noise(16, seed=1) / 10,
        "bn.mean": noise(16, seed=2) / 10,
        "bn.var": 1 + noise(16, seed=3) / 10,
        "layer1.0.conv1.weight": noise(16, 16, 3, 3) / 12,
        "shift": noise(16, seed=4) / 10,
        "fc.weight": noise(3, 16),
        "fc.bias": noise(3),
    }
    constants = {name: value.astype(dtype) for name, value in floats.items()}
    constants |= {"rows": [shape[0] if isinstance(shape[0], int) else -1, 16], "wide": [0, 3, 1, 1]}
    return model_of(nodes, {"x": shape}, "y", constants, opset, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def zoo_with_weights(name):
    """The zoo's graph, with seeded weights where the onnx package ships a ConstantOfShape."""
    model, random = onnx.load(ZOO[name]), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {layer.input[index] for layer in graph.node if layer.op_type == "BatchNormalization" for index in (1, 4)}
    factors = {layer.input[1] for layer in graph.node if layer.op_type == "Mul"}
    scales |= {layer.input[0] for layer in graph.node if layer.op_type == "Unsqueeze" and layer.output[0] in factors}
    gain = 1 if name in ("resnet50", "shufflenet") else 2  # their shortcuts carry the signal
    fills = [layer for layer in graph.node if layer.op_type == "ConstantOfShape"]
    for layer in fills:
        shape, value = stored[layer.input[0]].tolist(), layer.output[0]
        pattern = random.standard_normal(min(np.prod(shape), 1_000_003), np.float32)
        if value in scales:
            pattern = 0.9 + np.abs(pattern) / 10
        else:
            pattern *= np.float32(np.sqrt(gain / np.prod(shape[1:])) if len(shape) > 1 else 0.01)
        graph.initializer.append(numpy_helper.from_array(np.resize(pattern, shape), value))
        graph.input.append(helper.make_tensor_value_info(value, TensorProto.FLOAT, shape))
        graph.node.remove(layer)
    return model
