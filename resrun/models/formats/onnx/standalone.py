"""The standalone export, whose graph normalises uint8 pixels and ends in the output activation."""

from dataclasses import replace
from typing import Any

from resrun.errors import ModelError
from resrun.graph.graph import Graph, Node
from resrun.graph.serialize import typed
from resrun.models.network import Network
from resrun.models.signature import Signature
from resrun.models.tasks.sigmoid import BINARY
from resrun.models.tasks.single_label import SINGLE_LABEL

PIXELS, PROBABILITIES = "pixels", "probabilities"
STANDALONE_KEY = "standalone"  # in the description. Releases that would normalise twice refuse an unknown key


def standalone_graph(network: Network) -> Graph:
    """The graph from normalised images to PROBABILITIES, with no other value of that name or of PIXELS."""
    network.preprocessing.require_pictures()
    graph, free = network.scoring_graph, {name: f"{name}:inner" for name in (PIXELS, PROBABILITIES)}

    def renamed(values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(free.get(value, value) for value in values)

    def rewired(node: Node) -> list[Node]:
        return [replace(node.rewired(free), name=free.get(node.name, node.name), outputs=renamed(node.outputs))]

    graph = replace(graph.rewritten(rewired), inputs=renamed(graph.inputs), outputs=renamed(graph.outputs))
    return graph.followed_by(PROBABILITIES, network.task.activation, PROBABILITIES)


def standalone_signature(network: Network) -> Signature:
    activation = "Sigmoid" if network.task.multi_label else "Softmax"
    signature = Signature(
        PIXELS, PROBABILITIES, activation, channels_last=True, answers_calls=True, takes_integers=True
    )
    return replace(signature, normalisation=network.preprocessing)


def for_whole_graph(description: dict[str, Any]) -> dict[str, Any]:
    """A standalone file's description, for its nodes as they stand. They take raw pixels, and score each class."""
    return {key: value for key, value in description.items() if key != STANDALONE_KEY} | {
        "preprocessing": for_raw_pixels(typed(description.get("preprocessing"), dict, "the preprocessing")),
        "bgr": False,
        "task": SINGLE_LABEL.name if description.get("task") == BINARY.name else description.get("task"),
    }


def for_raw_pixels(preprocessing: dict[str, Any]) -> dict[str, Any]:
    if preprocessing.get("fit") in ("pad", "border"):  # these pad with the mean colour, which would become black
        raise ModelError("another tool has changed this standalone export. Give that tool one without --standalone")
    return preprocessing | {"mean": [0] * 3, "std": [1 / 255] * 3}
