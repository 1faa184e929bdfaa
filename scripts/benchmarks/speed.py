"""Time resrun beside PyTorch, ONNX Runtime and OpenVINO. Needs `pip install '.[benchmark]'`.

    speed.py infer resnet50 PHOTOS --batch 16 [--int8 | --bfloat16] [--instead MODEL]
    speed.py train resnet50 PHOTOS --batch 32 [--bfloat16]
    speed.py start resnet50 PHOTOS
    speed.py files resnet50 PHOTOS --images 600 [--megapixels 12]

Every engine gets the same weights, photos and threads, in a process of its own. They take turns, round
after round, so that a busy machine slows them alike. Each time is the median of the rounds, and each ratio is
that time divided by resrun's. The range of the single rounds' ratios, in brackets, shows the noise.

With --int8, resrun's int8 model races its own float32 one, and ONNX Runtime's int8 model in the peers and in
resrun. Both are calibrated on the photos that follow the batch. With --bfloat16 it also races its own float32;
OpenVINO takes bfloat16 too, and PyTorch runs under autocast. With --instead, resrun runs that other model, at
its own image size, and the answers are not compared.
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
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

import resrun
from resrun.data.images.discovery import find_images
from resrun.data.images.loader import load_pixels
from resrun.models.families.table import MODELS
from resrun.models.sources import open_network
from resrun.system.machine import usable_threads

TORCH_SCRIPT = Path(__file__).with_name("torch_resnet.py")
LEAST_ONNX_SCRIPT = """
import sys, numpy, onnxruntime, PIL.Image
x = numpy.asarray(PIL.Image.open(sys.argv[2]).convert("RGB").resize((224, 224)), "float32").transpose(2, 0, 1) / 255
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(None, {session.get_inputs()[0].name: x[None]})[0].argmax())
"""
TURN_SECONDS = 0.6
REST_SECONDS = 0.25  # lets the last engine's threads stop spinning
AGREEMENT = 1e-3  # of the largest output
INT8_CORRELATION = 0.9  # rounding moves every logit, so this only catches an engine that computes something else
BFLOAT16_AGREEMENT = 0.1
CALIBRATION_IMAGES = 32
SETTLING_STEPS = 30
LR, MOMENTUM = 1e-4, 0.9  # slow, so that steps on one batch leave the activations realistic

Run = Callable[[], object]
Agreement = Callable[[np.ndarray, np.ndarray], bool]


@dataclass(frozen=True)
class Case:
    weights: str
    onnx: str
    x: np.ndarray
    threads: int
    memory: str | None
    bfloat16: bool = False

    def load(self) -> resrun.Model:
        precision = "bfloat16" if self.bfloat16 else "float32"
        return resrun.load(self.weights, self.threads, self.memory, precision=precision)


def with_resrun(case: Case) -> Run:
    return partial(case.load(), case.x)


def torch_inputs(case: Case) -> tuple:
    import torch
    from torch_graph import TorchGraph

    torch.set_num_threads(case.threads)
    torch.set_flush_denormal(True)
    layout = {"memory_format": torch.channels_last}
    net, x = TorchGraph(open_network(case.weights)).to(**layout), torch.from_numpy(case.x).to(**layout)
    return torch, net, torch.autocast("cpu", torch.bfloat16, enabled=case.bfloat16)(lambda: net(x).float())


def with_pytorch(case: Case) -> Run:
    torch, _, forward = torch_inputs(case)
    return torch.inference_mode()(forward)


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
    settings = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": case.threads}
    settings["INFERENCE_PRECISION_HINT"] = "bf16" if case.bfloat16 else "f32"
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
    trainer = resrun.Trainer(model := case.load(), LR, MOMENTUM)
    return partial(trainer.step, case.x, np.arange(len(case.x)) % len(model.classes))


def training_pytorch(case: Case) -> Run:
    torch, net, forward = torch_inputs(case)
    optimiser = torch.optim.SGD(net.train().parameters(), LR, MOMENTUM)

    def run() -> object:
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits := forward(), torch.arange(len(case.x)) % logits.shape[1])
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
        median, ratios = statistics.median(times), np.divide(times, ours)
        print(
            f"{name:14} {1e3 * median / images:8.1f} ms/image  {median / statistics.median(ours):5.2f}x resrun's time"
            f"  ({ratios.min():.2f} to {ratios.max():.2f})"
        )


def nearly_equal(ours: np.ndarray, theirs: np.ndarray, within: float = AGREEMENT) -> bool:
    return bool(np.abs(theirs - ours).max() <= within * np.abs(theirs).max())


def correlated(ours: np.ndarray, theirs: np.ndarray) -> bool:
    return bool(np.corrcoef(ours, theirs)[0, 1] >= INT8_CORRELATION)


def int8_engines(case: Case, calibration: np.ndarray, folder: str) -> dict[str, Callable[[], Run]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from int8_accuracy import quantize_onnx

    small = replace(case, weights=f"{folder}/int8.safetensors", onnx=f"{folder}/int8.onnx")
    resrun.load(case.weights, case.threads).quantize(calibration).save(small.weights)
    quantize_onnx(case.onnx, small.onnx, calibration)
    return {
        "resrun": partial(with_resrun, small),
        "resrun float32": partial(with_resrun, case),
        "resrun on ONNX": partial(with_resrun, replace(small, weights=small.onnx)),
        "ONNX Runtime": partial(with_onnx_runtime, small),
        "OpenVINO": partial(with_openvino, small),
    }


def settle(model: resrun.Model, x: np.ndarray) -> None:
    """Fit a fresh model's running statistics to the photos, so that its maps keep their scale from layer to layer."""
    trainer = resrun.Trainer(model, lr=0)
    for _ in range(SETTLING_STEPS):
        trainer.step(np.resize(x, (4, *x.shape[1:])), np.zeros(4, int))


def race_engines(options: argparse.Namespace, folder: str) -> None:
    import torch
    from torch_graph import TorchGraph

    weights, onnx = f"{folder}/model.safetensors", f"{folder}/model.onnx"
    model = (resrun.create if options.fresh else resrun.load)(options.model)
    photos = (model.preprocess([photo])[0] for photo in cycle(find_images([options.photos])))
    x = np.array(list(islice(photos, options.batch)))
    if options.fresh:
        settle(model, x)
    model.save(weights)
    if options.mode == "infer":
        with warnings.catch_warnings(action="ignore"):
            naming = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(TorchGraph(open_network(weights)), torch.from_numpy(x[:1]), onnx, dynamo=False, **naming)
    case = Case(weights, onnx, x, options.threads, options.memory, options.bfloat16)
    if options.int8:
        engines = int8_engines(case, np.array(list(islice(photos, CALIBRATION_IMAGES))), folder)
    else:
        engines = {name: partial(make, case) for name, make in ENGINES[options.mode].items()}
    if options.instead:
        own = resrun.load(options.instead).preprocess(islice(cycle(find_images([options.photos])), options.batch))
        engines["resrun"] = partial(with_resrun, replace(case, weights=options.instead, x=own))
    if options.bfloat16:
        engines["resrun float32"] = partial(ENGINES[options.mode]["resrun"], replace(case, bfloat16=False))
    engines = {name: make for name, make in engines.items() if name not in options.without}
    near = partial(nearly_equal, within=BFLOAT16_AGREEMENT if options.bfloat16 else AGREEMENT)
    agree = (lambda *_: True) if options.instead else correlated if options.int8 else near
    race_in_processes(engines, options.rounds, options.batch, agree)


def race_in_processes(
    engines: dict[str, Callable[[], Run]], rounds: int, images: int, agree: Agreement = nearly_equal
) -> None:
    with ExitStack() as processes:
        turns, answers = {}, {}
        for name, make in engines.items():
            process = processes.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            answers[name] = process.submit(start_engine, make).result()
            turns[name] = lambda process=process: process.submit(take_turn).result()
        exact = "resrun float32" if "resrun float32" in answers else "resrun"  # two rounded models' errors would add
        for name, answer in answers.items():
            if not agree(answers[exact], answer):
                sys.exit(f"{exact} and {name} give different answers")
        race(turns, rounds, images)


def timed(*command: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def race_commands(options: argparse.Namespace, folder: str) -> None:
    """The whole of a command that classifies one photo, with weights and kernels already on disk."""
    photo, onnx = next(find_images([options.photos])), f"{folder}/model.onnx"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an editable install would compile its source at every start
    timed("-m", "resrun", "export", "--model", options.model, "--output", onnx)
    turns = {
        "resrun": partial(timed, "-m", "resrun", "classify", photo, "--model", options.model),
        "PyTorch": partial(timed, TORCH_SCRIPT, MODELS[options.model].hub_id, photo),
        "ONNX Runtime": partial(timed, "-c", LEAST_ONNX_SCRIPT, onnx, photo),
    }
    for warm_up in turns.values():
        warm_up()
    race(turns, options.rounds, images=1)


def enlarged(photo: str, megapixels: float, path: str) -> str:
    """Noise stands in for a sensor's, without which the file would be much smaller and quicker than a camera's."""
    height = round((0.75e6 * megapixels) ** 0.5)
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((height * 4 // 3, height)))
    noise = np.random.default_rng(0).normal(0, 4, (*pixels.shape[:2], 1))
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return path


def race_files(options: argparse.Namespace, folder: str) -> None:
    """Whole commands on many photos. `parts` is resrun's decoding alone plus its model alone, with no start-up."""
    photos, listing = list(islice(find_images([options.photos]), options.images)), Path(folder, "list.txt")
    if options.megapixels:
        photos = [enlarged(photo, options.megapixels, f"{folder}/{n}.jpg") for n, photo in enumerate(photos[:16])]
    print(f"{statistics.mean(map(os.path.getsize, photos)) / 1e3:.0f} kB for each photo")
    photos = list(islice(cycle(map(os.path.abspath, photos)), options.images))
    listing.write_text("\n".join(photos))
    model = resrun.load(options.model)
    preprocessing = model._session.network.preprocessing

    def parts() -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(options.threads) as pool:
            pixels = np.stack(list(pool.map(partial(load_pixels, preprocessing=preprocessing), photos)))
        decoding, x = time.perf_counter() - start, preprocessing.normalize(pixels)
        start = time.perf_counter()
        model(x)
        return decoding + time.perf_counter() - start

    model.classify(photos[:8])
    turns = {
        "resrun": partial(timed, "-m", "resrun", "classify", "--list", listing, "--model", options.model),
        "parts": parts,
    }
    with_workers, sample = partial(timed, TORCH_SCRIPT, MODELS[options.model].hub_id), Path(folder, "sample.txt")
    sample.write_text("\n".join(photos[: 32 * options.threads]))
    workers = min({0, options.threads // 2, options.threads}, key=partial(with_workers, sample))
    print(f"PyTorch is fastest with {workers} workers")
    turns["PyTorch"] = partial(with_workers, listing, workers)
    race(turns, options.rounds, options.images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=[*ENGINES, "start", "files"])
    parser.add_argument("model", help="for infer and train, any that resrun loads; otherwise a plain ResNet's name")
    parser.add_argument("photos", help="a folder of real photos")
    parser.add_argument("--batch", type=int, default=1)
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--int8", action="store_true", help="for infer: race the int8 models")
    precision.add_argument("--bfloat16", action="store_true", help="for infer and train, on a CPU that has it")
    parser.add_argument("--images", type=int, default=600, help="for files")
    parser.add_argument("--megapixels", type=float, help="for files: enlarge the photos to this size")
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--memory", help="a budget for resrun; the peers have none")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--fresh", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--instead", metavar="MODEL")
    parser.add_argument("--without", action="append", default=[], metavar="PEER", help="leave a peer out")
    options = parser.parse_args()
    if options.int8 and options.mode != "infer":
        parser.error("--int8 is for infer")
    if options.bfloat16 and options.mode not in ENGINES:
        parser.error("--bfloat16 is for infer and train")
    with tempfile.TemporaryDirectory() as folder:
        {"start": race_commands, "files": race_files}.get(options.mode, race_engines)(options, folder)


if __name__ == "__main__":
    main()
