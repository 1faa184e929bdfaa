"""Our ops, written with PyTorch's. Its own padding cannot be uneven, so these pad first."""

from resrun.graph.ops import MaxPool


def _padded(torch, window, x, fill=0.0):
    top, left, bottom, right = window.padding
    return torch.nn.functional.pad(x, (left, right, top, bottom), value=fill)


def torch_conv(torch, op, x, weight, bias=None):
    return torch.conv2d(_padded(torch, op.window, x), weight, bias, op.window.stride, 0, op.window.dilation, op.groups)


def torch_pool(torch, op, x):
    w, functional = op.window, torch.nn.functional
    if isinstance(op, MaxPool):
        return functional.max_pool2d(_padded(torch, w, x, -torch.inf), w.kernel, w.stride, 0, w.dilation)
    counted = _padded(torch, w, torch.ones_like(x), float(op.count_padding))
    return functional.avg_pool2d(_padded(torch, w, x), w.kernel, w.stride) / functional.avg_pool2d(
        counted, w.kernel, w.stride
    )
