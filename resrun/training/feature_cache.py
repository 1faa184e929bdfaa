"""Keeping images' features while the layers below the head stay as they are, so that no image is run twice."""

from collections.abc import Generator
from contextlib import closing
from pathlib import Path

import numpy as np

from resrun.engine.backend import Array
from resrun.evaluation.features import FeatureFile
from resrun.evaluation.samples import Samples
from resrun.runtime.answers import embedder
from resrun.runtime.predictor import ImageOptions
from resrun.runtime.session import Session


class FeatureCache:
    """Features by `Samples.ids`, in a temporary file in `folder`. Only rank 0 uses it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._rows = folder, np.full(0, -1)
        self._file: FeatureFile | None = None

    def _make_room_for(self, image: int) -> None:
        if image >= len(self._rows):
            self._rows = np.pad(self._rows, (0, image + 1), constant_values=-1)

    def add(self, image: int, features: Array) -> None:
        if self._file is None:
            self._file = FeatureFile(self.folder, features.size, 1)
        self._make_room_for(image)
        self._rows[image] = len(self._file)
        self._file.append(features)

    def close(self) -> None:
        """Forget the features. More can be added afterwards."""
        if self._file is not None:
            self._file.close()
            self._file, self._rows[:] = None, -1

    def features(self, session: Session, samples: Samples) -> Generator[Array, None, None]:
        """Yield each image's features, running only the images that are not cached. Raises ImageError."""
        assert samples.ids is not None
        self._make_room_for(int(samples.ids.max(initial=0)))
        missing = samples.take(np.flatnonzero(self._rows[samples.ids] < 0))
        predictor = embedder(session, ImageOptions(session.network.preprocessing))[0]
        with closing(predictor.map_or_raise(missing.paths)) as computed:
            for image in samples.ids:
                if self._rows[image] < 0:
                    self.add(image, next(computed)[1])
                assert self._file is not None
                yield self._file.read(self._rows[image], 1)[0]
            next(computed, None)  # so that the other ranks see the end of the images
