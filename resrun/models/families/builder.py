"""What every family builds its body with."""

from collections.abc import Iterator, Mapping
from itertools import count, takewhile

from resrun.errors import ModelError
from resrun.graph.graph import Builder
from resrun.graph.layer_ops import GroupNorm, Standardise
from resrun.graph.layers import squeeze_excite
from resrun.graph.ops import AvgPool, BatchNorm, Conv, Dense, MaxPool, Op, Relu, Shape, Window
from resrun.graph.tensor_ops import Unary
from resrun.models.families.heads import THROUGH_ONNX
from resrun.models.families.variant import Variant, number_in

Shapes = Mapping[str, Shape]
Geometry = tuple[int, int, str]  # the crop, the resize before it, and the interpolation

STEM_POOL = MaxPool(Window.square(3, stride=2, padding=1))
SHORTCUT_POOL = AvgPool(Window((2, 2), (2, 2), ceil=True), count_padding=False)
BIT_GROUPS, BIT_EPS = 32, 1e-8


def shape_of(shapes: Shapes, name: str, axes: int) -> Shape:
    if name not in shapes:
        raise ModelError(f"it lacks {name}")
    if len(shapes[name]) != axes or 0 in shapes[name]:
        raise ModelError(f"{name} has shape {shapes[name]}, where the network needs {axes} sizes above 0")
    return shapes[name]


class BodyBuilder(Builder):
    """Builds a network's body. It takes only filter shapes from the checkpoint; `Weights` then checks the rest."""

    # What the shapes may tell, beyond the family.
    kind = ""  # a closer name
    architectures = ".*"  # a pattern for those of timm's that it can be
    readings: tuple[str, ...] = ()  # variants with the same tensors, if several are common
    geometry: Geometry | None = None  # where it is not ImageNet's
    batch_norm = BatchNorm()

    def __init__(self, shapes: Shapes, variant: Variant) -> None:
        super().__init__()
        self.shapes, self.variant, self.channels = shapes, variant, dict[str, int]()
        self.activation: Op = Unary("silu") if "silu" in variant else Relu()

    def last_feature_map(self) -> str:
        """Add the layers from the input "x" up to the global pool, and return the last feature map's name."""
        raise NotImplementedError

    def after_pool(self, x: str) -> str:
        """Add any layers between the global pool and the classifier, and return the features' name."""
        return x

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.shapes

    def filters(self, layer: str) -> Shape:
        return shape_of(self.shapes, f"{layer}.weight", 4)

    def blocks(self, pattern: str, first_layer: str) -> Iterator[tuple[str, int, bool]]:
        """Yield (name, stage from 0, is first in its stage) for each block. {STAGE} and {BLOCK} count from 1."""

        def name(stage: int, block: int) -> str:
            return pattern.format(stage=stage, STAGE=stage + 1, block=block, BLOCK=block + 1)

        for stage in takewhile(lambda stage: self.has(f"{name(stage, 0)}.{first_layer}"), count()):
            for block in count():
                if not self.has(f"{name(stage, block)}.{first_layer}"):
                    break
                yield name(stage, block), stage, block == 0

    def add(self, name: str, op: Op, **inputs: str) -> str:
        self.channels.setdefault(name, self.channels.get(inputs.get("x", ""), 0))
        return super().add(name, op, **inputs)

    def act(self, name: str, x: str) -> str:
        return self.add(name, self.activation, x=x)

    def conv(self, name: str, x: str, kernel: int, stride: int = 1, may_group: bool = False, filters: int = 0) -> str:
        return self.conv_over(name, x, Window.square(kernel, stride, padding=kernel // 2), may_group, filters)

    def conv_over(self, name: str, x: str, window: Window, may_group: bool = False, filters: int = 0) -> str:
        stored, per_group, _, _ = self.filters(name)
        filters, channels = filters or stored, self.channels.setdefault(x, per_group)
        groups = channels // per_group if may_group and not channels % per_group else 1
        groups = 1 if filters % groups else groups
        inputs = {"weight": self.parameter(f"{name}.weight", filters, channels // groups, *window.kernel)}
        if "bit" in self.variant:
            inputs["weight"] = self.add(f"{name}.standardised", Standardise(BIT_EPS), **inputs)
        self.channels[name] = filters
        return self.add(name, Conv(window, groups), x=x, **inputs, **self.bias(name, filters))

    def dense(self, name: str, x: str, as_filters: bool = False) -> str:
        op = Dense(as_filters)
        self.channels[name] = outputs = shape_of(self.shapes, f"{name}.weight", 4 if as_filters else 2)[0]
        weight = self.parameter(f"{name}.weight", *op.weight_shape(outputs, self.channels[x]))
        return self.add(name, op, x=x, weight=weight, **self.bias(name, outputs))

    def bias(self, name: str, size: int) -> dict[str, str]:
        return {"bias": self.parameter(f"{name}.bias", size)} if f"{name}.bias" in self.shapes else {}

    def norm(self, name: str, x: str) -> str:
        channels, tensors = self.channels[x], {"weight": "weight", "bias": "bias"}
        groups = number_in(self.variant, "groups") or BIT_GROUPS * ("bit" in self.variant)
        width = number_in(self.variant, "group-width")
        if channels % (width or groups or 1):
            raise ModelError(f"{name} has {channels} channels, which do not divide by {width or groups}")
        groups = channels // width if width else groups
        tensors |= {} if groups else {"mean": "running_mean", "variance": "running_var"}
        inputs = {role: self.parameter(f"{name}.{tensor}", channels) for role, tensor in tensors.items()}
        return self.add(name, GroupNorm(groups) if groups else self.batch_norm, x=x, **inputs)

    def norm_act(self, name: str, x: str) -> str:
        return self.act(f"{name}.act", self.norm(name, x))

    def with_squeeze_excite(self, name: str, x: str, activation: Op, parts: tuple[str, str] = ("fc1", "fc2")) -> str:
        """`x` through squeeze-and-excitation if the checkpoint has that layer, or else `x` itself."""
        if not self.has(first := f"{name}.{parts[0]}"):
            return x
        return squeeze_excite(self, name, x, (self.channels[x], self.filters(first)[0]), activation, parts)

    def require_shortcut(self, conv: str, x: str, y: str, stride: int) -> bool:
        """Whether the shortcut from x to y has the projection `conv`. Raises if the shape changes without one."""
        if not self.has(conv) and (stride != 1 or self.channels[x] != self.channels[y]):
            raise ModelError(f"it lacks {conv}.weight. If that shortcut has no weights, {THROUGH_ONNX}")
        return self.has(conv)
