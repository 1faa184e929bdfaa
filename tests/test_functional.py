"""The functions' own work: arguments, ranks and errors. tests/pytorch compares their numbers with PyTorch's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import resrun
from resrun import functional as F
from tests.graphs import assert_close, seeded

X, W, B = seeded({"x": (2, 6, 9, 8), "w": (6, 2, 3, 2), "b": (6,)}).values()


def test_a_convolution_is_its_formula():
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(X, ((0, 0), (0, 0), (1, 1), (2, 2))), (3, 2), (2, 3))
    grouped = windows[:, :, ::2].reshape(2, 3, 2, 5, 11, 3, 2).astype(np.float64)
    expected = np.einsum("ngcyxij,gocij->ngoyx", grouped, W.reshape(3, 2, 2, 3, 2)).reshape(2, 6, 5, 11)
    y = F.conv2d(X, W, B, (2, 1), (1, 2), groups=3)
    assert_close(y, expected + B[:, None, None])
    assert (y.dtype, y.flags.c_contiguous, y.flags.owndata) == (np.float32, True, True)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_gradients_are_adjoints(name):
    settings = {"stride": (2, 3), "padding": 1, "dilation": (1, 2), "groups": 3}
    y = getattr(F, name)(X, W, **settings)
    dy = seeded({"dy": y.shape}, 1)["dy"]
    dx, dw, db = getattr(F, f"{name}_backward")(dy, X, W, **settings)
    assert np.vdot(dx, X) == pytest.approx(np.vdot(y, dy), 1e-4)
    assert np.vdot(dw, W) == pytest.approx(np.vdot(y, dy), 1e-4)
    assert_close(db, dy.sum((0, 2, 3)))


def test_any_dtype_strides_and_rank_give_the_same_and_inputs_are_untouched():
    x, before = X.copy(), X.copy()
    y = F.conv2d(x, W, groups=3)
    odd = np.asfortranarray(X[:, :, ::-1], np.float64)[:, :, ::-1]
    odd.flags.writeable = False
    np.testing.assert_array_equal(F.conv2d(odd, W.tolist(), groups=np.int64(3)), y)
    np.testing.assert_array_equal(F.conv2d(x[1], W, groups=3), y[1])
    np.testing.assert_array_equal(F.relu_backward(x, x), np.maximum(X, 0))
    assert F.relu(-2).shape == ()
    np.testing.assert_array_equal(x, before)


def test_a_changed_weight_is_seen_by_the_next_call():
    weight = W.copy()
    y = F.conv2d(X, weight, groups=3)
    weight *= 2
    np.testing.assert_array_equal(F.conv2d(X, weight, groups=3), 2 * y)


def test_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: F.conv2d(X * 2**scale, W, groups=3) / 2**scale, range(16)))
    np.testing.assert_array_equal(results, [results[0]] * 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.conv2d(X, W), r"conv2d .*x \(2, 6, 9, 8\), weight \(6, 2, 3, 2\): the input must have 2 channels"),
        (lambda: F.conv2d(X, W[0]), "must have 4 axes"),
        (lambda: F.conv2d(X, W, B[:5], groups=3), "each of the 6 channels"),
        (lambda: F.conv2d(X, W, stride=0), "stride must be"),
        (lambda: F.conv2d(X, W, stride=1.5), "an integer or a pair"),
        (lambda: F.conv2d(X, W, stride=2, padding="same"), "needs a stride of 1"),
        (lambda: F.conv2d(X[:0], W, groups=3), "at least 1"),
        (lambda: F.conv2d(None, W), "x must be an array of real numbers"),
        (lambda: F.conv2d(X * 1j, W), "not of complex"),
        (lambda: F.conv2d(X, W, padding=60_000, groups=3), "this call needs"),
        (lambda: F.conv2d_backward(X, X, W, groups=3), r"the result's shape, \(2, 6, 7, 7\)"),
        (lambda: F.conv2d_backward([[[1]]], np.ones((1, 99, 99)), [[[[1]]]], stride=99), "at most 4096"),
        (lambda: F.conv_transpose2d(X, W, stride=99), "at most 4096"),
        (lambda: F.conv_transpose2d(X, W, output_padding=1), "smaller than the stride"),
        (lambda: F.conv_transpose2d(X, W, padding=7), "the padding leaves"),
        (lambda: F.conv_transpose2d(X, W[:4]), "must have 4 channels"),
        (lambda: F.max_pool2d(X, 3, padding=2), "at most half the kernel"),
        (lambda: F.avg_pool2d(X, 10), "reaches over 10 pixels"),
        (lambda: F.adaptive_avg_pool2d(X, 2), "must be multiples"),
        (lambda: F.linear(X, W[:, :, 0, 0]), "must have 2 features"),
        (lambda: F.layer_norm(X, 6), r"last axes must be normalized_shape, \(6,\)"),
        (lambda: F.layer_norm(X, ()), "at least one size"),
        (lambda: F.layer_norm(X, (9, 8), X[0, 0].T), r"weight \(8, 9\)"),
        (lambda: F.layer_norm_backward(X.T, X, 8), "the result's shape"),
        (lambda: F.batch_norm(X, None, None), "needs running_mean"),
        (lambda: F.batch_norm(X, B[:2], B[:2]), "must have 6 values"),
        (lambda: F.batch_norm(X, list(B), list(B), training=True), "must be float NumPy arrays"),
        (lambda: F.batch_norm(B[None], None, None, training=True), "several values"),
    ],
)
def test_a_wrong_call_names_its_cause(call, message):
    with pytest.raises(resrun.Error, match=message):
        call()
