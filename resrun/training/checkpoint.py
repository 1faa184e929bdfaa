"""The checkpoint file: a model, its optimiser's state, and how far its run has come."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import ModelError, UsageError
from resrun.graph.graph import Graph
from resrun.graph.ops import Shape
from resrun.graph.passes.backward import accumulated_grad_of, velocity_of
from resrun.models.formats.model_file import CHECKPOINT_KEY, network_from, write_described
from resrun.models.formats.tensor_file import TensorFile
from resrun.models.network import Network
from resrun.models.weights import LazyTensors, Weights
from resrun.system.ranks import Ranks
from resrun.training.history import Epoch
from resrun.training.recipe import Recipe

# Version 2 adds settings to the recipe, whose defaults are what version 1 did. Version 3 adds more in that way, names
# the phase, and keeps the best epoch beside the output and not at it.
FORMAT_VERSION = 3
REMEDY = "To start the run anew, give --overwrite in place of --resume"


class Phase(StrEnum):
    PROBE = "probe"
    FINE_TUNE = "fine-tune"
    AVERAGE = "average"
    REFIT = "refit"
    CALIBRATE = "calibrate"
    STATISTICS = "statistics"


@dataclass
class Progress:
    """How far a run has come. The counts and sums cover the steps of the current epoch."""

    phase: Phase = Phase.PROBE
    epoch: int = 0
    step: int = 0
    scored: bool = False  # whether `history` ends with the weights as they are now
    lr: float | None = None
    images: int = 0
    loss_sum: float = 0.0
    right: int = 0
    seconds: float = 0.0
    history: list[Epoch] = field(default_factory=list)
    start_digest: str = ""  # of the file that holds the weights that fine-tuning began with
    replaces: bool = False  # whether another run's model is at the output, until this run finishes
    estimate: float | None = None  # the first head's cross-validated accuracy
    scale: float = 1.0  # by which calibration multiplied the best epoch's logits


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    state: Mapping[str, NDArray[Any]]
    recipe: Recipe
    progress: Progress
    data: str  # the images' fingerprint
    threads: int
    micro_batch: int | None  # the images that rank 0 runs at once
    other_micro_batches: tuple[int | None, ...] = ()  # the same for each other rank
    bfloat16: bool = False
    version: int = FORMAT_VERSION


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` with the whole file, or raise OutputError and leave it as it was."""
    run = {"version": FORMAT_VERSION, "recipe": asdict(checkpoint.recipe), "progress": asdict(checkpoint.progress)}
    run |= {"data": checkpoint.data, "threads": checkpoint.threads, "part": checkpoint.micro_batch}
    run |= {"other_parts": checkpoint.other_micro_batches} if checkpoint.other_micro_batches else {}
    run |= {"bfloat16": True} if checkpoint.bfloat16 else {}
    write_described(checkpoint.network, path, CHECKPOINT_KEY, lambda model: run | {"model": model}, checkpoint.state)


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint of any version. Its tensors are read when they are looked up."""
    file = TensorFile(path, REMEDY)
    try:
        run = json.loads(file.metadata[CHECKPOINT_KEY])
        if run["version"] not in range(1, FORMAT_VERSION + 1):
            raise ModelError(
                f"it has version {run['version']}, and this resrun reads up to {FORMAT_VERSION}. Upgrade resrun"
            )
        network = network_from(run["model"], lambda graph: Weights(file, _with_optimiser_state(graph, file)))
        progress = _read_progress(run["progress"])
        tensors, names = network.weights, _optimiser_state_shapes(network.graph)
        state = LazyTensors((name for name in tensors if name in names), tensors.__getitem__)
        weights = LazyTensors((name for name in tensors if name not in names), tensors.__getitem__)
        rest = Recipe(**run["recipe"]), progress, run["data"], run["threads"], run["part"]
        optional = tuple(run.get("other_parts", ())), run.get("bfloat16", False), run["version"]
        return Checkpoint(replace(network, weights=weights), state, *rest, *optional)
    except (ModelError, UsageError) as error:
        raise ModelError(f"cannot resume from {path}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError):
        raise file.damaged("it does not describe a training run") from None


def _read_progress(fields: dict[str, Any]) -> Progress:
    is_refitted, is_blended = fields.pop("refitted", False), fields.pop("blended", False)  # before version 3
    phase = fields.get("phase", Phase.CALIBRATE if is_refitted else Phase.REFIT if is_blended else Phase.FINE_TUNE)
    fields |= {"phase": Phase(phase), "history": [Epoch(**row) for row in fields["history"]]}
    return Progress(**fields)


def read_on_the_leader(path: Path, ranks: Ranks) -> Checkpoint | None:
    """Rank 0 reads the checkpoint, if any. Other ranks get a copy with zeros for tensors, until `align` fills them."""
    saved = read_checkpoint(path) if ranks.leads and path.exists() else None

    def outline() -> Checkpoint | None:
        if not saved:
            return None
        state = LazyTensors(saved.state, partial(_zeros, _optimiser_state_shapes(saved.network.graph)))
        return replace(saved, network=with_zeros(saved.network), state=state)

    blank = ranks.lead(outline)
    return saved or blank


def with_zeros(network: Network) -> Network:
    """A copy of a float32 network that is small to send, as its weights are zeros that are made on use."""
    return replace(network, weights=LazyTensors(network.weights, partial(_zeros, dict(network.graph.parameters))))


def _optimiser_state_shapes(graph: Graph) -> dict[str, Shape]:
    kinds = velocity_of, accumulated_grad_of
    return {kind(name): shape for name, shape in graph.parameters.items() for kind in kinds}


def _with_optimiser_state(graph: Graph, file: TensorFile) -> Graph:
    shapes = {name: shape for name, shape in _optimiser_state_shapes(graph).items() if name in file.layouts}
    return replace(graph, parameters={**graph.parameters, **shapes})


def _zeros(shapes: Mapping[str, Shape], name: str) -> NDArray[Any]:
    return np.zeros(shapes[name], np.float32) if name in shapes else np.zeros((), np.int64)  # a BatchNorm's counter
