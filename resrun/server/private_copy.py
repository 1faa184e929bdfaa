"""A model whose weights no other program can change, and the digest that names it."""

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resrun.errors import OutputError
from resrun.models.formats.model_file import read_network, save_network
from resrun.models.formats.open_file import OpenFile
from resrun.models.formats.table import format_of_file
from resrun.models.network import Network
from resrun.models.weights import LazyTensors

_PIECE_BYTES = 1 << 20


def private_copy(source: str, open_source: Callable[[], Network]) -> tuple[Network, str]:
    """The network of `source`, and its digest. The backend reads weights long after loading, so they are copied."""
    path = Path(os.path.expanduser(source))
    # Its reads fail if the path changes from now on.
    file = OpenFile(path, held=False) if os.path.isfile(path) else None
    network = open_source()
    signature = network.signature and replace(network.signature, all_outputs=None)  # side branches are never served
    network = replace(network, weights=_Spool(network.weights).tensors(), signature=signature)
    stored = file and format_of_file(path).save is save_network and read_network(path)
    if file and stored and _described(stored) == _described(network):  # an option such as --class-names can change it
        return network, _digest_of_file(file)
    return network, _digest_of_contents(network)


def _digest_of_file(file: OpenFile) -> str:
    digest = hashlib.sha256()
    for start in range(0, file.size, _PIECE_BYTES):
        digest.update(file.read(start, min(_PIECE_BYTES, file.size - start)))
    return f"sha256:{digest.hexdigest()}"


def _described(network: Network) -> str:
    """All but the weights that decides an answer."""
    judging = network.thresholds, network.min_probability, network.ood and network.ood.to_json()
    return ascii((network.graph.nodes, network.classes, network.preprocessing, network.task.name, judging))


def _digest_of_contents(network: Network) -> str:
    """For other formats, whose configs, class names and weights may lie in several files."""
    digest = hashlib.sha256(_described(network).encode())
    for name in sorted(network.graph.parameters):
        digest.update(network.weights[name].data)
    return f"sha256:{digest.hexdigest()}"


class _Spool:
    """Tensors in a temporary file that has no name, so that not even kill -9 leaves it behind."""

    def __init__(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype[Any]]] = {}
        self._seeking = threading.Lock()
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.raw.close).atexit = False
            for name in weights:
                self._add(name, weights[name])
            self._file.flush()
        except OSError as error:
            raise OutputError(
                f"cannot copy the model to the temporary folder: {error.strerror}. "
                "Set TMPDIR to a writable folder with room for it"
            ) from None

    def _add(self, name: str, tensor: NDArray[Any]) -> None:
        self._places[name] = self._file.tell(), tensor.shape, tensor.dtype
        self._file.write(tensor.data)

    def _read(self, name: str) -> NDArray[Any]:
        start, shape, dtype = self._places[name]
        tensor = np.empty(shape, dtype)
        with self._seeking:
            self._file.seek(start)
            self._file.readinto(tensor.data)
        return tensor

    def tensors(self) -> LazyTensors:
        return LazyTensors(self._places, self._read)
