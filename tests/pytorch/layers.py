"""Our ops, written with PyTorch's. Its own padding cannot be uneven, so these pad first."""

from resrun.graph.ops import MaxPool


def _sides(window, x):
    """ONNX's rule for auto_pad."""
    if not window.same:
        return window.padding
    totals = [
        max(0, (-(-x.shape[2 + a] // s) - 1) * s + window.reach(a) - x.shape[2 + a])
        for a, s in enumerate(window.stride)
    ]
    halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (*halves[0], *halves[1]) if window.same == "upper" else (*halves[1], *halves[0])


def _padded(torch, window, x, fill=0.0):
    top, left, bottom, right = _sides(window, x)
    return torch.nn.functional.pad(x, (left, right, top, bottom), value=fill)


def torch_conv(torch, op, x, weight, bias=None):
    return torch.conv2d(_padded(torch, op.window, x), weight, bias, op.window.stride, 0, op.window.dilation, op.groups)


def torch_pool(torch, op, x):
    w, functional = op.window, torch.nn.functional
    if isinstance(op, MaxPool):
        y = functional.max_pool2d(_padded(torch, w, x, -torch.inf), w.kernel, w.stride, 0, w.dilation, w.ceil)
    else:  # PyTorch's average has no dilation, so the sums are convolutions
        ones, over = (
            torch.ones(x.shape[1], 1, *w.kernel),
            (0, w.ceil * (w.stride[1] - 1), 0, w.ceil * (w.stride[0] - 1)),
        )
        total, count = (
            torch.conv2d(functional.pad(padded, over), ones, None, w.stride, 0, w.dilation, x.shape[1])
            for padded in (_padded(torch, w, x), _padded(torch, w, torch.ones_like(x), float(op.count_padding)))
        )
        y = total / count.clamp(min=1)
    # In ceil mode, no window starts in the far padding.
    height, width = (-(-(x.shape[2 + a] + _sides(w, x)[a]) // w.stride[a]) for a in (0, 1))
    return y[:, :, :height, :width] if w.ceil else y
