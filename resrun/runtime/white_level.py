"""Choosing one white level for a data set's 16-bit and float images."""

import logging
import math
from array import array
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from resrun.data.images.decode import white_level_evidence
from resrun.data.images.depth import NEARLY_BLACK, OPTION, Extent
from resrun.data.images.preprocessing import Preprocessing
from resrun.data.images.rows import RowImage
from resrun.engine.ledger import Ledger
from resrun.errors import DataError, ImageError
from resrun.runtime.session import Session
from resrun.system.pool import ordered_map
from resrun.system.progress import ProgressLog
from resrun.system.text import counted, printable

log = logging.getLogger("resrun")

# Other files are not opened, so a set of photos costs nothing. A misnamed one is still read or refused by its content.
_DEEP_SUFFIXES = ".png", ".apng", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".pfm"


def preprocessing_for(session: Session, paths: Iterable[str], *, for_new_model: bool = False) -> Preprocessing:
    """The model's preprocessing, with a white level for these images if they need one. Raises DataError.

    `for_new_model` says that the weights will learn these images at that level. One that the network inherits from
    an earlier training must then suit them too.
    """
    preprocessing = session.network.preprocessing
    own = preprocessing.white_level
    path, widest, low, count, brights = "", Extent(0, -math.inf, 0, False), math.inf, 0, array("d")
    for name, extent in () if own and not for_new_model else _pixel_value_ranges(session, paths):
        low, count = min(low, extent.low), count + 1
        if extent.high > widest.high:
            path, widest = name, extent
        if not extent.is_stated:
            brights.append(extent.bright)
    if not brights:
        return preprocessing
    whole, images = widest._replace(low=low), counted(count, "image")
    if not (white := own or (widest.high if widest.is_stated else whole.usual_white)):
        raise DataError(f"the images have {whole}, and state no white level. {whole.choices()}")
    why = "the model has it" if own else f"{printable(path)} has {widest}"
    dark = [bright for bright in brights if bright <= NEARLY_BLACK * white]
    if 2 * len(dark) > count:
        usual = Extent(0, max(dark), max(dark), whole.is_float).usual_white or white
        raise DataError(
            f"the white level would be {white:.10g}, as {why}, but that leaves {len(dark):,} of {images} nearly black. "
            f"Give {OPTION}: {usual if usual < white else max(dark):.10g} to brighten them, "
            f"or {white:.10g} to leave them dark"
        )
    # Too near 16 bits to tell which of the two the weights were trained for.
    if white == 2**14 - 1 and not (own or for_new_model or widest.is_stated):
        raise DataError(
            f"the images have {whole}, and state no white level. "
            f"Give {OPTION}: 16383 if they have 14 bits, or 65535 if they are dim 16-bit ones"
        )
    log.info("The white level is %.10g for %s, as %s. --white-level sets another.", white, images, why)
    return replace(preprocessing, white_level=float(white))


def _may_be_deep(path: str) -> bool:
    return path.column.may_be_deep(path.row) if isinstance(path, RowImage) else path.lower().endswith(_DEEP_SUFFIXES)


def _pixel_value_ranges(session: Session, paths: Iterable[str]) -> Iterator[tuple[str, Extent]]:
    budget, threads = session.budget, session.runtime.threads
    ledger = Ledger(budget.room, 1)

    def reserve(size: int) -> AbstractContextManager[object]:
        budget.require(size, "that", "")
        return ledger.borrow(size)

    def measure(path: str) -> tuple[str, Extent | None]:
        try:
            return path, white_level_evidence(path, reserve)
        except ImageError:  # the job itself will name it
            return path, None

    measured = ordered_map(measure, filter(_may_be_deep, paths), threads, 4 * threads)
    return ((path, extent) for path, extent in ProgressLog("finding the white level").over(measured) if extent)
