"""PyTorch's newer exporter writes `x[:, [2, 1, 0]]` as a GatherND between two Transposes."""

from dataclasses import replace

from resrun.models.formats.onnx.file import Body


def with_plain_gathers(body: Body) -> Body:
    """Replace each such GatherND by a Gather along the indexed axis, so that the batch stays on axis 0."""
    layers, constants = list(body.layers), dict(body.constants)
    for place, layer in enumerate(body.layers):
        if (
            layer.op != "GatherND"
            or any(layer.attributes.values())
            or (len(layer.inputs), len(layer.outputs)) != (2, 1)
        ):
            continue
        before = next((each for each in layers if layer.inputs[0] in each.outputs), None)
        after = {index: each for index, each in enumerate(layers) if layer.outputs[0] in each.reads}
        indices, around = constants.get(layer.inputs[1]), [before, *after.values()]
        orders = [each.attributes.get("perm") if each and each.op == "Transpose" else None for each in around]
        if not (before and indices and indices.shape[1:] == (1,)) or layer.outputs[0] in body.outputs:
            continue
        if not all(
            isinstance(order, list) and order and sorted(order) == [*range(len(orders[0] or ()))] for order in orders
        ):
            continue
        first = before.attributes["perm"]
        constants[flat := f"{layer.inputs[1]}\0flat"] = indices.reshaped(indices.shape[:1])
        layers[place] = replace(layer, op="Gather", inputs=(*before.inputs, flat), attributes={"axis": first[0]})
        for index, each in after.items():
            layers[index] = replace(each, attributes={"perm": [first[axis] for axis in each.attributes["perm"]]})
    return replace(body, constants=constants, layers=tuple(layers)).only(body.outputs)
