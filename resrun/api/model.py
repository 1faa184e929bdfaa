"""`Model`, the public face of a session, and the two ways to make one."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from resrun.api.options import taking_options
from resrun.api.tables import Results
from resrun.data.images.discovery import find_images
from resrun.data.images.loader import ImageSource
from resrun.data.images.snapshots import snapshot
from resrun.data.images.streams import captured, is_stream
from resrun.data.objects.kinds import is_table
from resrun.data.objects.reading import Objects
from resrun.data.objects.values import is_encoded, stored_image
from resrun.engine.backend import Array
from resrun.errors import DataError, ImageError, ModelError, UsageError, checked_count
from resrun.jobs.options import ModelChoice
from resrun.models.custom import custom_graph
from resrun.models.families.table import DEFAULT_MODEL
from resrun.models.formats.table import ModelSource, loading, open_tensors, save_by_suffix
from resrun.models.network import NoClassifierError, with_sigmoids
from resrun.models.overrides import Overrides
from resrun.models.results import Result
from resrun.models.sources import fresh_network, open_network
from resrun.nn import Layer
from resrun.runtime.answers import Ranking, embedder
from resrun.runtime.arrays import checked_images
from resrun.runtime.batcher import Batcher
from resrun.runtime.observer import Observer
from resrun.runtime.predictor import ImageOptions, Predictor
from resrun.runtime.session import Session
from resrun.runtime.settings import Runtime

if TYPE_CHECKING:
    from resrun.runtime.graph_session import GraphSession

log = logging.getLogger("resrun")


class Model:
    """An image classifier. Make one with `resrun.load` or `resrun.create`. Any number of threads may call it."""

    def __init__(self, runner: "Session | GraphSession") -> None:
        self._runner = runner
        if isinstance(runner, Session):
            self._shared_predictor, self._batcher = Predictor(runner), Batcher(runner.runtime.threads)

    @property
    def _session(self) -> Session:
        if isinstance(self._runner, Session):
            return self._runner
        raise ModelError(f"{self._runner.refusal}. In Python, resrun.load(...).run(inputs) computes its outputs")

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._runner,)

    def __repr__(self) -> str:
        return f"<resrun.Model {self.name}, {self._runner.summary}, {self._runner.runtime.backend} backend>"

    @property
    def name(self) -> str:
        return self._runner.name

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._session.network.classes

    def __call__(self, x: ArrayLike) -> Array:
        """Normalised float images (N, C, H, W), of any size and strides -> logits (N, classes).

        A channels-last ONNX file also takes its own (N, H, W, C). If it has one output, it then gives that.
        """
        if not isinstance(runner := self._runner, Session):
            return runner(x)
        signature, channels = runner.signature, runner.network.preprocessing.shape[0]
        x = checked_images(x, signature.takes_integers)
        if signature.channels_last and x.shape[3] != channels:
            return runner(x)
        if signature.answers_calls:
            return runner.run({signature.input: x})[signature.output]
        return runner(signature.channels_first(x, channels))

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Arrays by the names of the graph's inputs -> arrays by the names of its outputs."""
        return self._runner.run(inputs)

    def classify(
        self,
        images: ImageSource | Iterable[ImageSource],
        topk: int | None = 5,
        *,
        errors: Literal["raise", "keep"] = "raise",
        fit: str | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        exact_jpeg: bool = False,
        reject_unknown: bool = False,
        min_probability: float | None = None,
    ) -> Results:
        """The likeliest classes of each image: a path, folder or zip, an open file, bytes, a PIL image or an array.

        An image that cannot be read raises ImageError, or with `errors="keep"` fills its result's `error`.
        `topk=None` gives each class that reaches its threshold, in a model that was trained on several labels.
        With that, `reject_unknown` or a `min_probability` (default: the model's), results have `unsure` and `reason`.
        """
        settings = {"fit": fit, "image_size": image_size, "batch_size": batch_size, "exact_jpeg": exact_jpeg}
        settings |= {"reject_unknown": reject_unknown, "min_probability": min_probability}  # type: ignore[dict-item]
        return Results(self.classify_stream(images, topk, errors=errors, **settings))  # type: ignore[arg-type]

    def classify_stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        topk: int | None = 5,
        *,
        errors: Literal["raise", "keep"] = "raise",
        fit: str | None = None,
        image_size: int | None = None,
        batch_size: int | None = None,
        exact_jpeg: bool = False,
        reject_unknown: bool = False,
        min_probability: float | None = None,
    ) -> Iterator[Result]:
        """As `classify`, but yields each result as it is ready. Memory stays flat however many images there are."""
        if errors not in ("raise", "keep"):
            raise UsageError(f'errors must be "raise" or "keep", not {errors!r}')
        ranking, keep = self._ranking(topk, reject_unknown, min_probability), errors == "keep"
        predictor = ranking.predictor(self._session, self._options(fit, image_size, batch_size, exact_jpeg))
        outcomes = (predictor.map if keep else predictor.map_or_raise)(_each_image(images, keep))
        return (ranking(image, y) for image, y in outcomes)

    def _ranking(self, topk: int | None, reject_unknown: bool = False, min_probability: float | None = None) -> Ranking:
        self._session.network.require_scores()
        count = None if topk is None else checked_count("topk", topk)
        return Ranking(self._session.network, count, bool(reject_unknown), min_probability)

    def submit(self, image: ImageSource, topk: int | None = 5) -> Future[Result]:
        """Start classifying one image, in a batch with other callers'. A bad one's future raises ImageError."""
        ranking = self._ranking(topk)
        return self._batcher.submit(self._shared_predictor, snapshot(image), ranking)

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
        predictor, width = embedder(self._session, self._options(fit, image_size, batch_size, exact_jpeg))
        rows = (y.reshape(-1) for _, y in predictor.map_or_raise(_each_image(images, False)))
        return np.fromiter(rows, np.dtype((np.float32, (width,))))

    def preprocess(
        self,
        images: ImageSource | Iterable[ImageSource],
        *,
        fit: str | None = None,
        image_size: int | None = None,
        exact_jpeg: bool = False,
    ) -> Array:
        """The normalised (N, C, H, W) floats that `model(x)` takes, of all that `classify` takes."""
        given, each = images if isinstance(images, list | tuple) else [images], _each_image(images, False)
        can_list = all(isinstance(image, str | os.PathLike | bytes | Image.Image | np.ndarray) for image in given)
        predictor = Predictor(self._session, self._options(fit, image_size, None, exact_jpeg))
        return predictor.inputs(list(each) if can_list else each)  # listing others would hold a copy of each

    def features(self, x: ArrayLike, stage: str = "layer4") -> Array:
        """The (N, C, H, W) output of "stem", or of "layer1" to "layer4", for normalised images."""
        return self._session.features(x, stage)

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

        def on_image(error: ImageError | None) -> None:
            if error and errors == "raise":
                raise error
            if error:
                log.warning("Left out %s", error)

        if errors not in ("raise", "skip"):
            raise UsageError(f'errors must be "raise" or "skip", not {errors!r}')
        names = [keep_float] if isinstance(keep_float, str) else list(keep_float or ())
        if getattr(images, "ndim", 0) == 4 and "float" in str(getattr(images, "dtype", "")):
            network = quantizing.from_array(self._session, checked_images(images), names)  # type: ignore[arg-type]
        else:
            network = quantizing.from_pictures(self._session, _each_image(images, errors == "skip"), names, on_image)
        held = sum(tensor.nbytes for tensor in network.weights.values())
        return Model(Session(network, self._session.runtime.another(held)))

    def _options(
        self, fit: str | None, image_size: int | None, batch_size: int | None, exact_jpeg: bool
    ) -> ImageOptions:
        batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
        return ImageOptions(self._session.network.preprocessing.adjusted(image_size, fit), exact_jpeg, batch_size)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every tensor, with torchvision's names and layouts."""
        return self._session.copied_weights()

    def load_state_dict(self, source: ModelSource) -> None:
        """Take every tensor from a state dict, a .safetensors file or a PyTorch checkpoint, or else take none."""
        tensors = open_tensors(source)
        session = self._session
        with loading("the state dict" if isinstance(source, Mapping) else source):
            session.load_weights(tensors)

    def save(
        self, path: str | os.PathLike[str], *, standalone: bool = False, min_probability: float | None = None
    ) -> None:
        """Write the network, its weights, class names and preprocessing: as ONNX for .onnx, else as safetensors.

        ONNX gets NAME.json beside it. If `standalone`, it takes uint8 pixels and gives probabilities.
        `min_probability` is stored as every consumer's default, and 0 removes the model's own.
        """
        save_by_suffix(self._session.network, path, standalone=bool(standalone), min_probability=min_probability)


@taking_options(ModelChoice, without="model")
def load(
    source: ModelSource = DEFAULT_MODEL,
    threads: int | None = None,
    memory: int | str | None = None,
    *,
    backend: str = "CPU",
    precision: str | None = None,
    **options: Any,
) -> Model:
    """Open a model by its name, Hugging Face id, file or folder, or from a state dict.

    `memory` bounds what the model adds to this process: bytes, or text such as "2GB". `precision` is how convolutions
    multiply: "float32", "bfloat16", or "auto" for the faster on this CPU.

    The options say what a file does not. `class_names` may be a list, and `mean` and `std` numbers.
    """
    overrides = Overrides.of(**options)
    runtime = Runtime(threads, memory, backend, precision)
    refuse_layers(source)
    try:
        return Model(Session(open_network(source, overrides=overrides, budget=runtime.budget), runtime))
    except NoClassifierError as refusal:
        if overrides != Overrides():
            raise
        from resrun.runtime.graph_session import GraphSession

        return Model(GraphSession(refusal.file, str(refusal), runtime))


def refuse_layers(source: object) -> None:
    if isinstance(source, Layer):
        raise UsageError("layers only describe a network: make a model of them with resrun.create")


def create(
    name: str | Layer,
    classes: int | Sequence[str] | None = None,
    seed: int = 0,
    *,
    image_size: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    backend: str = "CPU",
    precision: str | None = None,
    multi_label: bool = False,
) -> Model:
    """A named network, or one of `resrun.nn` layers, with fresh random weights.

    `classes` is their number or their names. `image_size` is the side that pictures are scaled to.
    """
    runtime = Runtime(threads, memory, backend, precision)
    if not isinstance(name, str | Layer):
        kind = f"{type(name).__module__}.{type(name).__name__}"
        raise UsageError(f"a network is a name, or layers from resrun.nn; not {kind}")
    net = name if isinstance(name, str) else custom_graph(name._add_to)
    network = fresh_network(net, classes=classes, seed=seed, image_size=image_size)
    return Model(Session(with_sigmoids(network) if multi_label else network, runtime))


def _each_image(images: Any, keep_errors: bool) -> Iterator[ImageSource]:
    if is_table(images):
        yield from Objects(images, "images", Observer().over).images(must_exist=False) if len(images) else ()
        return
    alone = isinstance(images, str | os.PathLike | Image.Image) or is_stream(images) or not isinstance(images, Iterable)
    alone = alone or is_encoded(images)
    # An iterator may yield one object again and again. A list's images all exist at once, and need no copies.
    take = captured if alone or isinstance(images, list | tuple | np.ndarray) else snapshot
    for image in [images] if alone or (isinstance(images, np.ndarray) and images.ndim < 4) else images:
        image = stored_image(image)
        try:
            yield from find_images([os.fspath(image)]) if isinstance(image, str | os.PathLike) else [take(image)]
        except DataError:
            if not keep_errors:
                raise
            yield image  # a folder with no images, which then fails in its own place
