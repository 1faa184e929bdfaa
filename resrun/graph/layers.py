"""Layers that take several nodes. The families of networks and `resrun.nn` both build them here."""

from resrun.graph.graph import Builder
from resrun.graph.layer_ops import ChannelConv, Gate
from resrun.graph.ops import AvgPool, Conv, GlobalAvgPool, Op, Window
from resrun.graph.tensor_ops import FLATTEN, Concat, Reshape, Slice, Unary

ONE_PIXEL = Reshape((0, 0, 1, 1))


def within(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


def squeeze_excite(
    net: Builder,
    name: str,
    x: str,
    widths: tuple[int, int],
    activation: Op,
    parts: tuple[str, str] = ("fc1", "fc2"),
    ending: str = "sigmoid",
) -> str:
    """Squeeze-and-excitation (arXiv:1709.01507). `widths` is (channels, hidden), and `parts` names the two layers."""

    def layer(part: str, source: str, inputs: int, outputs: int) -> str:
        own = within(name, part)
        weight, bias = net.parameter(f"{own}.weight", outputs, inputs, 1, 1), net.parameter(f"{own}.bias", outputs)
        return net.add(own, Conv(Window((1, 1))), x=source, weight=weight, bias=bias)

    y = net.add(within(name, "pixel"), ONE_PIXEL, x=net.add(within(name, "pool"), GlobalAvgPool(), x=x))
    y = net.add(within(name, "act"), activation, x=layer(parts[0], y, *widths))
    logits = net.add(within(name, "flat"), FLATTEN, x=layer(parts[1], y, *widths[::-1]))
    return _sigmoid_gate(net, name, x, logits, ending)


def channel_attention(net: Builder, name: str, x: str, taps: int) -> str:
    """Efficient Channel Attention (arXiv:1910.03151): gate `x` by a 1-D convolution over its pooled channels."""
    pooled, conv = net.add(within(name, "pool"), GlobalAvgPool(), x=x), within(name, "conv")
    weight = net.parameter(f"{conv}.weight", 1, 1, taps)
    return _sigmoid_gate(net, name, x, net.add(conv, ChannelConv(), x=pooled, weight=weight))


def _sigmoid_gate(net: Builder, name: str, x: str, logits: str, function: str = "sigmoid") -> str:
    scale = net.add(within(name, "sigmoid"), Unary(function), x=logits)
    return net.add(within(name, "gate"), Gate(), x=x, scale=scale)


def blur_pool(net: Builder, name: str, x: str, stride: int = 2, reflect: bool = True) -> str:
    """Anti-aliased downsampling (arXiv:1904.11486): pad the edges, blur by (1, 2, 1) as two averages, stride."""
    for axis, side in ((3, "columns"), (2, "rows")) if reflect else ():
        before = net.add(within(name, f"{side}_before"), Slice(axis, 1, 2), x=x)
        after = net.add(within(name, f"{side}_after"), Slice(axis, -2, -1), x=x)
        x = net.add(within(name, side), Concat(axis), x0=before, x1=x, x2=after)
    x = net.add(within(name, "smooth"), AvgPool(Window.square(2, padding=0 if reflect else 1)), x=x)
    return net.add(within(name, "pool"), AvgPool(Window.square(2, stride)), x=x)
