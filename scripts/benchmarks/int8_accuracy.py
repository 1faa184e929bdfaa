"""Top-1 in float32, in int8, and after ONNX Runtime's quantiser, with the same calibration images. Needs `.[pytorch]`.

python scripts/benchmarks/int8_accuracy.py MODEL CALIBRATION_FOLDER LABELLED_LIST
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime import quantization

import resrun
from resrun.data.images.discovery import find_images
from resrun.data.images.loader import load_pixels
from resrun.data.lists.layouts import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.evaluation.samples import Samples

PEERS = {
    "ONNX Runtime, min/max": quantization.CalibrationMethod.MinMax,
    "ONNX Runtime, percentile": quantization.CalibrationMethod.Percentile,
}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._feeds = iter({"x": image[None]} for image in x)

    def get_next(self):
        return next(self._feeds, None)


def quantize_onnx(source, target, calibration, method=quantization.CalibrationMethod.MinMax):
    """Write ONNX Runtime's statically quantised form of the file `source`, whose input is named x."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        folded = Path(folder, "folded.onnx")
        quantization.quant_pre_process(source, folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            target,
            Reader(calibration),
            per_channel=True,
            reduce_range=True,  # without VNNI, 8-bit weights can saturate, so ONNX Runtime's documentation advises this
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=method,
        )


def peer_logits(model, calibration, x, method):
    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "plain.onnx"), Path(folder, "small.onnx")
        model.save(plain)
        quantize_onnx(plain, small, calibration, method)
        session = onnxruntime.InferenceSession(small)
        return np.concatenate([session.run(None, {"x": image[None]})[0] for image in x])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "calibration", "labelled":
        parser.add_argument(name)
    job = parser.parse_args()
    model = resrun.load(job.model)
    preprocessing, samples = (
        model._session.network.preprocessing,
        Samples.of(read_dataset(job.labelled, ListOptions()), model._session.network),
    )
    calibration, x = (
        preprocessing.normalize(np.stack([load_pixels(path, preprocessing) for path in paths]))
        for paths in (find_images([job.calibration]), samples.paths)
    )
    exact = model(x).argmax(1)

    def show(name, answers):
        print(
            f"{name:26} top-1 {np.mean(answers == samples.labels):.2%}, agreement {np.mean(answers == exact):.2%}",
            flush=True,
        )

    show("float32", exact)
    show("resrun int8", model.quantize(calibration)(x).argmax(1))
    for name, method in PEERS.items():
        show(name, peer_logits(model, calibration, x, method).argmax(1))


if __name__ == "__main__":
    main()
