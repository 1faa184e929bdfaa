"""An exported int8 model against ONNX Runtime's own quantized file, in ONNX Runtime and OpenVINO. Needs `.[pytorch]`.

python scripts/benchmarks/int8_export.py MODEL CALIBRATION_FOLDER [--labelled LIST] [--batch N] [--threads N]
"""

import argparse
import logging
import os
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import islice

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from int8_accuracy import quantize_onnx
from speed import CALIBRATION_IMAGES, Case, with_onnx_runtime, with_openvino

import resrun
from resrun.data.images.discovery import find_images
from resrun.data.lists.layouts import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.evaluation.samples import Samples

RUNTIMES = {"ONNX Runtime": with_onnx_runtime, "OpenVINO": with_openvino}


def median_milliseconds(runs, rounds, clock):
    """The runs take turns, so that a change in the machine's speed touches them alike."""
    times = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times, strict=True):
            run()  # brings its weights back into the cache
            start = clock()
            run()
            own.append(1e3 * (clock() - start))
    return [statistics.median(own) for own in times]


def compare_accuracy(small, case, labelled):
    samples = Samples.of(read_dataset(labelled, ListOptions()), small._session.network)
    x, step = small.preprocess(samples.paths), len(case.x)
    ours = small(x).argmax(1)
    print(f"{'resrun':13} top-1 {np.mean(ours == samples.labels):.2%}")
    for name, make in RUNTIMES.items():
        run, answers = make(case), []
        for start in range(0, len(x), step):
            case.x[...] = np.resize(x[start : start + step], case.x.shape)
            answers += np.reshape(run(), (step, -1)).argmax(1).tolist()
        theirs = np.array(answers[: len(x)])
        print(f"{name:13} top-1 {np.mean(theirs == samples.labels):.2%}, agreement {np.mean(theirs == ours):.2%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration")
    parser.add_argument("--labelled", help="a list of images, on which to compare top-1")
    for name, default in {"--batch": 1, "--threads": 1, "--rounds": 20}.items():
        parser.add_argument(name, type=int, default=default)
    job = parser.parse_args()
    logging.disable(logging.WARNING)
    model = resrun.load(job.model, job.threads)
    calibration = model.preprocess(list(islice(find_images([job.calibration]), CALIBRATION_IMAGES)))
    with tempfile.TemporaryDirectory() as folder:
        plain, ours, peer = (f"{folder}/{name}.onnx" for name in ("plain", "ours", "peer"))
        model.save(plain)
        (small := model.quantize(calibration)).save(ours)
        quantize_onnx(plain, peer, calibration)
        case = Case("", ours, np.resize(calibration, (job.batch, *calibration.shape[1:])), job.threads, None)
        clock = time.process_time if job.threads == 1 else time.perf_counter
        for name, make in RUNTIMES.items():
            runs = [make(replace(case, onnx=file)) for file in (ours, peer, plain)]
            own, theirs, floats = (each / job.batch for each in median_milliseconds(runs, job.rounds, clock))
            print(f"{name:13} {own:.1f} ms/image, {own / theirs:.2f}x the peer's {theirs:.1f}; float32 {floats:.1f}")
        if job.labelled:
            compare_accuracy(small, case, job.labelled)


if __name__ == "__main__":
    main()
