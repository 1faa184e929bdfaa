"""Time resrun beside PyTorch, ONNX Runtime and OpenVINO. Needs `pip install '.[benchmark]'`.

    benchmark.py infer resnet50 PHOTOS --batch 16
    benchmark.py train resnet50 PHOTOS --batch 32
    benchmark.py start resnet50 PHOTOS

Every engine gets the same weights, photos and threads, in a process of its own. They take turns, round
after round, so that a busy machine slows them alike. The result is the median of the rounds' ratios.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import resrun
from resrun.data.discovery import find_images
from resrun.machine import usable_threads
from resrun.models.table import MODELS

TURN_SECONDS = 0.6
REST_SECONDS = 0.25  # lets the last engine's threads stop spinning
AGREEMENT = 1e-3
LR, MOMENTUM = 1e-4, 0.9  # slow, so that steps on one batch leave the activations realistic

Run = Callable[[], object]


@dataclass(frozen=True)
class Case:
    weights: str
    onnx: str
    x: np.ndarray
    threads: int
    memory: str | None


def with_resrun(case: Case) -> Run:
    return partial(resrun.load(case.weights, case.threads, case.memory), case.x)


def torch_inputs(case: Case) -> tuple:
    import torch
    import torch_resnet

    torch.set_num_threads(case.threads)
    torch.set_flush_denormal(True)
    layout = {"memory_format": torch.channels_last}
    return torch, torch_resnet.load(case.weights).to(**layout), torch.from_numpy(case.x).to(**layout)


def with_pytorch(case: Case) -> Run:
    torch, net, x = torch_inputs(case)
    return partial(torch.inference_mode()(net), x)


def with_onnx_runtime(case: Case) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = case.threads
    return partial(onnxruntime.InferenceSession(case.onnx, settings).run, None, {"x": case.x})


def with_openvino(case: Case) -> Run:
    """One image to a request and one stream to a thread, which is OpenVINO's fastest way through a batch."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then reports nothing
    import openvino

    network = openvino.Core().read_model(case.onnx)
    network.reshape([1, *case.x.shape[1:]])
    streams = min(case.threads, len(case.x))
    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": case.threads, "INFERENCE_PRECISION_HINT": "f32"}
    requests = openvino.AsyncInferQueue(openvino.compile_model(network, "CPU", settings), streams)
    logits = [None] * len(case.x)
    requests.set_callback(lambda request, index: logits.__setitem__(index, request.get_output_tensor().data[0].copy()))

    def run() -> object:
        for index, image in enumerate(case.x):
            requests.start_async([image[None]], index)
        requests.wait_all()
        return logits

    return run


def training_resrun(case: Case) -> Run:
    trainer = resrun.Trainer(resrun.load(case.weights, case.threads, case.memory), LR, MOMENTUM)
    return partial(trainer.step, case.x, np.arange(len(case.x)))


def training_pytorch(case: Case) -> Run:
    torch, net, x = torch_inputs(case)
    optimiser = torch.optim.SGD(net.train().parameters(), LR, MOMENTUM)

    def run() -> object:
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(x), torch.arange(len(x)))
        loss.backward()
        optimiser.step()
        return loss.item()

    return run


ENGINES = {
    "train": {"resrun": training_resrun, "PyTorch": training_pytorch},
    "infer": {
        "resrun": with_resrun,
        "PyTorch": with_pytorch,
        "ONNX Runtime": with_onnx_runtime,
        "OpenVINO": with_openvino,
    },
}

_run: Run  # in an engine's process


def start_engine(make: Callable[[], Run]) -> np.ndarray:
    global _run
    _run = make()
    return np.ravel(np.asarray(_run()))


def take_turn() -> float:
    marks = [time.perf_counter()]
    while marks[-1] < marks[0] + TURN_SECONDS:
        _run()
        marks.append(time.perf_counter())
    return float(np.median(np.diff(marks)))


def race(turns: dict[str, Callable[[], float]], rounds: int, images: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            time.sleep(REST_SECONDS)
            seconds[name].append(turn())
    ours = seconds["resrun"]
    for name, times in seconds.items():
        ratio = statistics.median(theirs / own for theirs, own in zip(times, ours, strict=True))
        print(f"{name:13} {1e3 * statistics.median(times) / images:8.1f} ms/image  {ratio:5.2f}x resrun's time")


def race_engines(options: argparse.Namespace, folder: str) -> None:
    import torch
    import torch_resnet

    weights, onnx = f"{folder}/model.safetensors", f"{folder}/model.onnx"
    (resrun.create if options.fresh else resrun.load)(options.model).save(weights)
    x = np.array(
        [torch_resnet.read_photo(path) for path in islice(cycle(find_images([options.photos])), options.batch)]
    )
    if options.mode == "infer":
        with warnings.catch_warnings(action="ignore"):
            naming = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(torch_resnet.load(weights), torch.from_numpy(x[:1]), onnx, dynamo=False, **naming)
    case = Case(weights, onnx, x, options.threads, options.memory)
    engines = {name: partial(make, case) for name, make in ENGINES[options.mode].items() if name not in options.without}
    race_in_processes(engines, options.rounds, options.batch)


def race_in_processes(engines: dict[str, Callable[[], Run]], rounds: int, images: int) -> None:
    with ExitStack() as processes:
        turns, answers = {}, {}
        for name, make in engines.items():
            process = processes.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            answers[name] = process.submit(start_engine, make).result()
            turns[name] = lambda process=process: process.submit(take_turn).result()
        for name, answer in answers.items():
            if not np.abs(answer - answers["resrun"]).max() <= AGREEMENT * np.abs(answer).max():
                sys.exit(f"resrun and {name} give different answers")
        race(turns, rounds, images)


def race_commands(options: argparse.Namespace) -> None:
    """The whole of a command that classifies one photo, with weights and kernels already on disk."""

    def timed(*command: object) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
        return time.perf_counter() - start

    photo, script = next(find_images([options.photos])), Path(__file__).with_name("torch_resnet.py")
    turns = {
        "resrun": partial(timed, "-m", "resrun", "classify", photo, "--model", options.model),
        "PyTorch": partial(timed, script, MODELS[options.model].hub_id, photo),
    }
    for warm_up in turns.values():
        warm_up()
    race(turns, options.rounds, images=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=[*ENGINES, "start"])
    parser.add_argument("model")
    parser.add_argument("photos", help="a folder of real photos")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--memory", help="a budget for resrun; the peers have none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--fresh", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--without", action="append", default=[], metavar="PEER", help="leave a peer out")
    options = parser.parse_args()
    if options.mode == "start":
        race_commands(options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            race_engines(options, folder)


if __name__ == "__main__":
    main()
