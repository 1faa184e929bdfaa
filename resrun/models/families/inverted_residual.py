"""The body of a MobileNet or an EfficientNet, from its blocks' layers and its design."""

from collections.abc import Callable, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from resrun.errors import ModelError
from resrun.graph.layers import blur_pool, squeeze_excite
from resrun.graph.ops import Add, AvgPool, BatchNorm, Op, Relu, Window
from resrun.graph.tensor_ops import ACTIVATIONS, Concat, Slice
from resrun.models.families.builder import BodyBuilder, Geometry, Shapes
from resrun.models.families.designs import design_for
from resrun.models.families.variant import TENSORFLOW, Variant

TENSORFLOW_EPS = 1e-3
_ACTIVATIONS: dict[str, Op] = {
    "r": Relu(),
    "6": ACTIVATIONS["relu6"],
    "h": ACTIVATIONS["hardswish"],
    "s": ACTIVATIONS["silu"],
}


class Unit(NamedTuple):
    conv: str
    norm: str


class Block(NamedTuple):
    name: str
    units: tuple[Unit, ...]
    gate: str = ""  # squeeze-and-excitation, which comes before the last unit


class Layout(NamedTuple):
    """The layers that a checkpoint has, under its library's names."""

    stem: Unit
    stages: Sequence[Sequence[Block]]
    gate_layers: tuple[str, str]
    head: Unit | None = None  # before the global pool
    neck: Unit | None = None  # after it: a linear layer, and a norm if the checkpoint has it
    batch_norm: BatchNorm | None = None  # torchvision's, which has one variant of each network
    geometry: Geometry | None = None


class InvertedResidualBuilder(BodyBuilder):
    def __init__(self, read: Callable[[Shapes], Layout], shapes: Shapes, variant: Variant) -> None:
        super().__init__(shapes, variant)
        self._layout = layout = read(shapes)
        is_unbiased = layout.neck and f"{layout.neck.conv}.bias" not in shapes
        stages = " ".join(self._summary(stage[0]) for stage in layout.stages)
        self._design = design = design_for(stages + " unbiased" * bool(is_unbiased))
        self.kind, self.geometry, is_timms = design.name, layout.geometry, not layout.batch_norm
        self.architectures = f"(tf_)?({design.architectures})" if is_timms else "(?!)"
        self.readings = design.readings if is_timms else ()
        self._pads_same = TENSORFLOW in variant or design.readings == (TENSORFLOW,)
        self.batch_norm = layout.batch_norm or BatchNorm(TENSORFLOW_EPS if self._pads_same else design.eps)

    def last_feature_map(self) -> str:
        design, layout = self._design, self._layout
        self.activation = _ACTIVATIONS[design.outer]
        x = self._unit(layout.stem, "x", stride=2)
        for number, stage in enumerate(layout.stages):
            self.activation = _ACTIVATIONS[design.activations[number] if design.activations else design.outer]
            for block in stage:
                x = self._block(block, x, int(design.strides[number]) if block is stage[0] else 1, number)
        self.activation = _ACTIVATIONS[design.outer]
        return self._unit(layout.head, x) if layout.head else x

    def after_pool(self, x: str) -> str:
        if not (neck := self._layout.neck):
            return x
        x = self.dense(neck.conv, x, as_filters=len(self.shapes[f"{neck.conv}.weight"]) == 4)
        return self.act(f"{neck.conv}.act", self.norm(neck.norm, x) if self.has(neck.norm) else x)

    def _parts(self, conv: str) -> list[str]:
        """MixNet splits a layer's channels among several convolutions."""
        return list(takewhile(self.has, (f"{conv}.{number}" for number in count()))) or [conv]

    def _kernel(self, unit: Unit) -> int:
        return self.filters(self._parts(unit.conv)[-1])[2] | 1

    def _summary(self, block: Block) -> str:
        """The block as `Design.stages` describes it."""
        kernels = [self._kernel(unit) for unit in block.units]
        if len(kernels) == 2:
            kind = "D" if self.filters(block.units[0].conv)[1] == 1 else "F"
        else:
            kind = "C" if len(kernels) == 1 else "I"
        kind = "U" if block.units[-1].conv.endswith("pw_proj.conv") else kind
        kind = "M" if any(len(self._parts(unit.conv)) > 1 for unit in block.units) else kind
        return f"{kind}{max(kernels)}{'g' * bool(block.gate)}"

    def _block(self, block: Block, x: str, stride: int, stage: int) -> str:
        design, (*inner, last), y = self._design, block.units, x
        strided = next((unit for unit in reversed(block.units) if self._kernel(unit) > 1), last)
        for unit in block.units:
            if unit is last and block.gate:
                y = self._gated(block.gate, y)
            is_linear = (unit is last and inner and not design.separable) or "dw_start" in unit.conv
            step = stride if unit is strided else 1
            pools = step > 1 and not self.variant.isdisjoint(("avg-pool", "blur-pool"))
            y = self._unit(unit, y, 1 if pools else step, bool(is_linear))
            y = self._antialiased(f"{unit.conv}.aa", y) if pools else y
        has_shortcut = stride == 1 and self.channels[x] == self.channels[y] and not design.separable
        if has_shortcut and stage not in design.no_shortcuts and block.name != design.no_shortcut:
            return self.add(f"{block.name}.add", Add(), x=y, other=x)
        return y

    def _gated(self, name: str, x: str) -> str:
        design, layers = self._design, self._layout.gate_layers
        widths = self.channels[x], self.filters(f"{name}.{layers[0]}")[0]
        inner = Relu() if design.relu_in_gates else self.activation
        return squeeze_excite(self, name, x, widths, inner, layers, "hardsigmoid" if design.outer == "h" else "sigmoid")

    def _antialiased(self, name: str, x: str) -> str:
        if "avg-pool" in self.variant:
            return self.add(name, AvgPool(Window.square(2, 2)), x=x)
        return blur_pool(self, name, x, reflect=False)

    def _unit(self, unit: Unit, x: str, stride: int = 1, is_linear: bool = False) -> str:
        parts = self._parts(unit.conv)
        x = self.norm(unit.norm, self._mixed(unit.conv, x, stride) if parts[1:] else self._conv(unit.conv, x, stride))
        return x if is_linear else self.act(f"{unit.norm}.act", x)

    def _conv(self, name: str, x: str, stride: int) -> str:
        kernel = self.filters(name)[2] | 1
        window = Window.square(kernel, stride, kernel // 2)
        if self._pads_same and stride > 1:  # at stride 1, the two paddings are the same
            window = Window((kernel, kernel), (stride, stride), same="upper")
        return self.conv_over(name, x, window, may_group=kernel > 1)

    def _mixed(self, name: str, x: str, stride: int) -> str:
        start, outputs = 0, []
        for part in self._parts(name):
            filters, per_group, kernel, _ = self.filters(part)
            self.channels[f"{part}.input"] = width = filters if kernel > 1 else per_group
            outputs.append(self._conv(part, self.add(f"{part}.input", Slice(1, start, start + width), x=x), stride))
            start += width
        if start != self.channels[x]:
            raise ModelError(
                f"the parts of {name} take {start} channels, where the layer before gives {self.channels[x]}"
            )
        self.channels[name] = sum(self.channels[output] for output in outputs)
        return self.add(name, Concat(1), **{f"x{number}": output for number, output in enumerate(outputs)})
