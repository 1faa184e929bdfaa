"""Text from a file, made fit for messages and for the names of layers."""

import re
from collections import Counter
from itertools import pairwise

from onnx import NodeProto

LONGEST_NAME = 100
WEIGHTED = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"),
    *("QLinearConv", "QLinearMatMul", "QGemm", "ConvInteger", "MatMulInteger"),
)


def text(value: str | bytes) -> str:
    """Decode a protobuf string, which arrives as bytes if it is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def shown(value: object, longest: int = LONGEST_NAME) -> str:
    """`value` as text for a message: truncated, and with control characters escaped."""
    whole = str(value)
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:longest]) + "..." * (len(whole) > longest)


def layer_name(node: NodeProto) -> str:
    """The path of the PyTorch module that the node came from, such as layer1.0.conv1, or else the node's own name."""
    op, own = text(node.op_type), text(node.name)
    if op in WEIGHTED and len(node.input) > 1 and (stem := re.fullmatch(r"(.+)\.weight", text(node.input[1]))):
        return _plain(stem[1])
    scopes = [text(entry.value) for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes"]
    if scopes:  # as in ['', 'layer1', 'layer1.0', 'add_35']
        module = "".join(re.findall(r"'([^']*)'", scopes[0])[-2:-1])
    elif own.startswith("/"):  # as in /layer1/layer1.0/conv1/Conv
        parts = own.split("/")[1:]
        module = ".".join(a for a, b in pairwise(parts) if not b.startswith(f"{a}."))
    else:
        return _plain(own or "".join(map(text, node.output[:1])) or op)
    stands_alone = module and (op in WEIGHTED or op.lower() in module.rpartition(".")[2])
    return _plain(module if stands_alone else f"{module}.{op.lower()}".lstrip("."))


def _plain(name: str) -> str:
    return re.sub(r"[^\w./-]+", "_", name[:LONGEST_NAME]) or "_"


class Names:
    """Makes unique names. They never contain ':', which is reserved for names that the engine makes."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def new(self, wanted: str) -> str:
        name = stem = ".".join(map(_plain, wanted.split(".")))
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 1
        return name
