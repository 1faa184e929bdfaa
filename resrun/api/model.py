"""`Model`: a network, ready to run on this machine."""

import logging
import os
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from resrun.data.images.discovery import find_images
from resrun.data.images.loader import ImageSource, load_pixels
from resrun.engine.backend import Array, Backend, backend_name
from resrun.engine.batching import run_batch
from resrun.engine.budget import Budget
from resrun.engine.cpu import CpuBackend
from resrun.engine.reference import Interpreter
from resrun.engine.verify import LayerCheck, compare
from resrun.engine.workspace import Workspace
from resrun.errors import DataError, ImageError, ModelError, ShapeError, UsageError, checked_count
from resrun.graph.graph import Node
from resrun.graph.int8_ops import parameter_bytes
from resrun.graph.ops import Softmax
from resrun.kernels.isa import current_isa
from resrun.models.formats.model_file import save_network
from resrun.models.formats.table import loading, open_tensors
from resrun.models.formats.unwrap import unwrap
from resrun.models.network import Network, NoClassifierError, Signature
from resrun.models.overrides import ClassNames, Numbers, Overrides
from resrun.models.results import Prediction, Result
from resrun.models.sources import fresh_network, open_network
from resrun.models.table import DEFAULT_MODEL
from resrun.models.weights import Weights
from resrun.nn import Layer
from resrun.runtime.embedding import Embedder
from resrun.runtime.predictor import ImageOptions, Pipeline
from resrun.system import machine
from resrun.system.pool import PerProcess
from resrun.system.signals import uninterrupted

log = logging.getLogger("resrun")

PROBABILITIES = ":probabilities"

ModelSource = str | os.PathLike[str] | Mapping[str, Any]


class Runtime:
    """How a model runs. Made before the model is opened, so that the budget counts what opening it takes."""

    def __init__(
        self, threads: int | None, memory: int | str | None, backend: str, *, whole_process: bool = False
    ) -> None:
        self.threads, self.backend, self.isa = machine.checked_threads(threads), backend_name(backend), current_isa()
        self._memory = None if memory is None else machine.parse_bytes(memory)
        self._since = 0 if whole_process else machine.resident_memory()
        if memory is not None and self.backend == "Interpreter":
            log.warning("The Interpreter backend is a plain reference, and does not keep to a memory budget.")

    def another(self, held: int) -> "Runtime":
        """The same settings for a second model, which already holds some bytes."""
        runtime = copy(self)
        runtime._since = machine.resident_memory() - held
        return runtime

    def budget(self) -> Budget:
        return Budget.measure(self._memory, self.threads, self._since)


class Model:
    """An image classifier. Make one with `resrun.load` or `resrun.create`. Any number of threads may call it."""

    def __init__(self, network: Network, runtime: Runtime) -> None:
        self._runtime, self._budget = runtime, runtime.budget()
        self._held: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # the bytes of each optimiser's state
        self._training_memory: list[Workspace] = []  # the last step's, until inference wants the room
        self._turn = PerProcess(threading.RLock)  # held through a training step, so that a new call waits for it
        self._adopt(network)

    def _adopt(self, network: Network) -> None:
        """Take another network, or new values of this one's weights."""
        self._network = network
        self._live_backend: Backend | None = None

    @property
    def _backend(self) -> Backend:
        with self._turn.get():
            if self._live_backend is None:
                self._training_memory.clear()
                self._live_backend = self._new_backend(self._budget.spending(sum(self._held.values())))
            return self._live_backend

    def _new_backend(self, budget: Budget) -> Backend:
        graph, weights, runtime = self._network.graph, self._network.weights, self._runtime
        softmax = Node("softmax", Softmax(), {"x": graph.outputs[0]}, (PROBABILITIES,))
        graph = replace(graph, nodes=(*graph.nodes, softmax), outputs=(PROBABILITIES,))
        if runtime.backend == "CPU":
            return CpuBackend(graph, weights, runtime.threads, budget, runtime.isa)
        return Interpreter(graph, weights)

    def _reopen(self, path: Path) -> None:
        """Become the model that training saved, and let go of the memory that training took."""
        self._training_memory.clear()
        self._adopt(open_network(path))
        self._budget = self._budget.spending(-self._unread_bytes())

    def _unread_bytes(self) -> int:
        """The size of the weights, while they are still in their file."""
        return 0 if isinstance(self._network.weights, dict) else parameter_bytes(self._network.graph)

    def _training_budget(self, optimiser: object) -> Budget:
        others = sum(size for holder, size in self._held.items() if holder is not optimiser)
        return self._budget.spending(self._unread_bytes() + others)

    def _weights_to_change(self) -> dict[str, NDArray[Any]]:
        """The weights, read into memory if need be. All that was packed from them is dropped."""
        self._live_backend = None
        if not isinstance(weights := self._network.weights, dict):
            weights, self._budget = dict(weights), self._budget.spending(self._unread_bytes())
            self._adopt(replace(self._network, weights=weights))
        return weights

    def __repr__(self) -> str:
        return f"<resrun.Model {self.name}, {len(self.classes)} classes, {self._runtime.backend} backend>"

    @property
    def name(self) -> str:
        return self._network.name

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._network.classes

    def __call__(self, x: ArrayLike) -> Array:
        """Normalised float images (N, C, H, W), of any size and strides -> logits (N, classes)."""
        x = checked_images(x)
        if not len(x):
            return np.empty((0, len(self.classes)), np.float32)
        graph = self._network.graph
        try:
            return run_batch(self._backend, graph, x)
        except ShapeError:
            graph.shapes({graph.inputs[0]: x.shape})  # raises again, with the caller's batch size, not a worker's
            raise

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Arrays by the names of the graph's inputs -> arrays by the names of its outputs."""
        graph = self._network.graph
        signature = self._network.signature or Signature(graph.inputs[0], graph.outputs[0])
        require_inputs(inputs, [signature.input])
        try:
            y = self(inputs[signature.input])
        except UsageError as error:
            raise type(error)(f"input {signature.input!r}: {error}") from None
        if signature.ending:
            y -= y.max(1, keepdims=True)
            y -= np.log(np.exp(y).sum(1, keepdims=True))
            y = np.exp(y) if signature.ending == "Softmax" else y
        return {signature.output: y.reshape(y.shape + (1,) * signature.extra_axes)}

    def classify(
        self,
        images: ImageSource | Iterable[ImageSource],
        topk: int = 5,
        *,
        errors: Literal["raise", "keep"] = "raise",
        fit: str | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        exact_jpeg: bool = False,
    ) -> list[Result]:
        """The likeliest classes of each image: a path, a folder, a PIL image or an (H, W, C) uint8 array.

        An image that cannot be read raises ImageError, or with `errors="keep"` fills its result's `error`.
        """
        settings = {"fit": fit, "image_size": image_size, "batch_size": batch_size, "exact_jpeg": exact_jpeg}
        return list(self.classify_stream(images, topk, errors=errors, **settings))  # type: ignore[arg-type]

    def classify_stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        topk: int = 5,
        *,
        errors: Literal["raise", "keep"] = "raise",
        fit: str | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        exact_jpeg: bool = False,
    ) -> Iterator[Result]:
        """As `classify`, but yields each result as it is ready. Memory stays flat however many images there are."""
        if errors not in ("raise", "keep"):
            raise UsageError(f'errors must be "raise" or "keep", not {errors!r}')
        options = self._options(fit, image_size, batch_size, exact_jpeg)
        return self._classify(
            _each_image(images, errors == "keep"), checked_count("topk", topk), options, keep_errors=errors == "keep"
        )

    def embed(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        fit: str | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        exact_jpeg: bool = False,
    ) -> Array:
        """The pooled features that enter the classifier, as float32 (N, features), of all that `classify` takes.

        An image that cannot be read raises ImageError.
        """
        return Embedder(self, self._options(fit, image_size, batch_size, exact_jpeg)).matrix(_each_image(images, False))

    def quantize(
        self,
        images: ImageSource | Iterable[ImageSource] | ArrayLike,
        *,
        errors: Literal["raise", "skip"] = "raise",
        keep_float: str | Iterable[str] | None = None,
    ) -> "Model":
        """A new int8 model, calibrated on a few dozen images: all that `classify` takes, or normalised (N, C, H, W).

        An image that cannot be read raises ImageError, or with `errors="skip"` is logged and left out.
        `keep_float` names layers or stages, such as "layer1", that stay in float32.
        """
        from resrun.quantization import quantizing

        def tell(error: ImageError | None) -> None:
            if error and errors == "raise":
                raise error
            if error:
                log.warning("Left out %s", error)

        if errors not in ("raise", "skip"):
            raise UsageError(f'errors must be "raise" or "skip", not {errors!r}')
        names = [keep_float] if isinstance(keep_float, str) else list(keep_float or ())
        if getattr(images, "ndim", 0) == 4 and "float" in str(getattr(images, "dtype", "")):
            network = quantizing.from_array(self, checked_images(images), names)  # type: ignore[arg-type]
        else:
            network = quantizing.from_pictures(self, _each_image(images, errors == "skip"), names, tell)
        return Model(network, self._runtime.another(sum(tensor.nbytes for tensor in network.weights.values())))

    def _options(
        self, fit: str | None, image_size: int | None, batch_size: int | None, exact_jpeg: bool
    ) -> ImageOptions:
        batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
        return ImageOptions(self._network.preprocessing.adjusted(image_size, fit), exact_jpeg, batch_size)

    def _pipeline(self, options: ImageOptions, output: str = PROBABILITIES, budget: Budget | None = None) -> Pipeline:
        """With a `budget`, one that plans for a later time when only that much will be free."""
        backend, names = self._new_backend(budget) if budget else self._backend, (self._network.graph.inputs[0], output)
        return Pipeline(backend, self._runtime.threads, names, options)

    def _outcomes(
        self, images: Iterable[ImageSource], options: ImageOptions, output: str = PROBABILITIES
    ) -> Iterator[tuple[ImageSource, Array | ImageError]]:
        backend = self._backend
        for image, outcome in self._pipeline(options, output).run(images):
            if self._live_backend is not backend:
                raise UsageError("the model took a training step while it was classifying; start again after the step")
            if not isinstance(outcome, ImageError) and not np.isfinite(outcome).all():
                raise ModelError(f"{self.name} gives outputs that are not finite: its weights are damaged or diverged")
            yield image, outcome

    def _classify(
        self, images: Iterable[ImageSource], topk: int, options: ImageOptions, *, keep_errors: bool
    ) -> Iterator[Result]:
        for image, outcome in self._outcomes(images, options):
            path = os.fspath(image) if isinstance(image, str | os.PathLike) else None
            if isinstance(outcome, ImageError):
                if not keep_errors:
                    raise outcome
                yield Result(path, error=outcome.cause)
            else:
                best = np.argsort(-outcome, kind="stable")[:topk].tolist()
                yield Result(
                    path, tuple(Prediction(index, self.classes[index], float(outcome[index])) for index in best)
                )

    def _verify(self, image: ImageSource | None, image_size: int | None) -> list[LayerCheck]:
        preprocessing = self._network.preprocessing.adjusted(image_size)
        if image is None:
            image = np.random.default_rng(0).integers(0, 256, (preprocessing.resize, preprocessing.resize, 3), np.uint8)
        x = preprocessing.normalize(load_pixels(image, preprocessing)[None])
        return list(compare(self._network.graph, self._network.weights, self._backend, x, self._runtime.threads))

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every tensor, with torchvision's names and layouts."""
        return {name: np.array(tensor) for name, tensor in self._network.weights.items()}

    def load_state_dict(self, source: ModelSource) -> None:
        """Take every tensor from a state dict, a .safetensors file or a PyTorch checkpoint, or else take none."""
        tensors = open_tensors(source)
        with self._turn.get(), loading("the state dict" if isinstance(source, Mapping) else source):
            # Opening drops prefixes such as `net.`, which this model's own names may have too.
            own = unwrap({name: name for name in self._network.weights}, lambda _: True, "The model")
            new = Weights(tensors, self._network.graph, {name: bare for bare, name in own.items()})
            for _ in new.values():  # reading checks them, and holding them all would double the memory
                pass
            weights = self._weights_to_change()
            with uninterrupted():
                for name, tensor in new.items():
                    weights[name][...] = tensor

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the network, its weights, class names and preprocessing: as ONNX for .onnx, else as safetensors."""
        suffix = Path(path).suffix.lower()
        if suffix in (".pt", ".pth"):
            raise UsageError(f"cannot write {path}: resrun saves .safetensors and .onnx files")
        if suffix == ".onnx":
            from resrun.models.formats.onnx.export import save_onnx

            save_onnx(self._network, path)
        else:
            save_network(self._network, path)


def load(
    source: ModelSource = DEFAULT_MODEL,
    threads: int | None = None,
    memory: int | str | None = None,
    *,
    backend: str = "CPU",
    class_names: ClassNames | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    resize: int | None = None,
    image_size: int | None = None,
) -> Model:
    """Open a model by its name, Hugging Face id, file or folder, or from a state dict.

    `memory` bounds what the model adds to this process: bytes, or text such as "2GB". The last five say what a
    file does not: `class_names` is a list or a text file, `mean` and `std` are of pixels from 0 to 1, and the
    shorter side is scaled to `resize` before the central `image_size` is cropped.
    """
    overrides = Overrides.of(class_names, mean, std, resize, image_size)
    return open_model(source, Runtime(threads, memory, backend), overrides)


def open_model(source: ModelSource, runtime: Runtime, overrides: Overrides, *, progress: bool = True) -> Model:
    try:
        return Model(open_network(source, progress=progress, overrides=overrides, budget=runtime.budget), runtime)
    except NoClassifierError as refusal:
        if overrides != Overrides():
            raise
        from resrun.runtime.graph_session import GraphModel

        return GraphModel(refusal.file, str(refusal), runtime)


def create(
    name: str | Layer,
    classes: int | Sequence[str] | None = None,
    seed: int = 0,
    *,
    image_size: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: str = "CPU",
) -> Model:
    """A named network, or one of `resrun.nn` layers, with fresh random weights.

    `classes` is their number or their names. `image_size` is the side that pictures are scaled to.
    """
    runtime = Runtime(threads, memory, backend)
    return Model(fresh_network(name, classes=classes, seed=seed, image_size=image_size), runtime)


def require_inputs(given: object, names: Collection[str]) -> None:
    listed = ", ".join(map(repr, names)) or "none"
    if not isinstance(given, Mapping):
        raise UsageError(f"run takes a dict of arrays, not {type(given).__name__}. The model's inputs are: {listed}")
    faults = [f"{name!r} is missing" for name in names if name not in given]
    faults += [f"{name!r} is not an input" for name in given if name not in names]
    if faults:
        raise UsageError(f"{', '.join(faults)}. The model's inputs are: {listed}")


def checked_images(x: ArrayLike) -> Array:
    try:
        x = np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"the input must be an array of floats: {error}") from None
    if x.dtype.kind != "f":
        raise UsageError(f"the input must be normalised floats, not {x.dtype}; `classify` takes plain pictures")
    if x.ndim != 4:
        raise ShapeError(f"the input must be (N, C, H, W), not {x.shape}")
    return x


def _each_image(images: Any, keep_errors: bool) -> Iterator[ImageSource]:
    alone = isinstance(images, str | bytes | os.PathLike | Image.Image) or not isinstance(images, Iterable)
    for image in [images] if alone or (isinstance(images, np.ndarray) and images.ndim < 4) else images:
        try:
            yield from find_images([os.fspath(image)]) if isinstance(image, str | os.PathLike) else [image]
        except DataError:
            if not keep_errors:
                raise
            yield image  # a folder with no images, which then fails in its own place
