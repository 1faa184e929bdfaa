"""A model as its file has it, beside the one that the preprocessing options make of it."""

import logging
from contextlib import suppress
from dataclasses import replace

from resrun.errors import Error
from resrun.jobs.opening import open_session
from resrun.jobs.options import ModelChoice, Resources
from resrun.models.network import Network
from resrun.runtime.session import Session

log = logging.getLogger("resrun")

_SIZE, _COLOUR = ("image_size", "resize"), ("mean", "std", "bgr")
_PREPROCESSING = *_SIZE, *_COLOUR, "fit", "interpolation", "white_level"


def open_with_original(choice: ModelChoice, resources: Resources) -> tuple[Session, Network]:
    """The session, and the network without the preprocessing options. Warns if those drop its OOD statistics."""
    original = _original(choice, resources)  # first, so that the session's budget counts it
    session = open_session(choice, resources)
    if original and original.ood and not session.network.ood:
        log.warning(
            "The new file will not take --reject-unknown: the model's statistics hold only for its own preprocessing. "
            "To keep them, leave out the options that change it. Or first give those options to "
            "`resrun train DATA --model MODEL --keep-head --epochs 0`, and use the model that it writes."
        )
    return session, original or session.network


def _original(choice: ModelChoice, resources: Resources) -> Network | None:
    """The model opened with as few of the user's preprocessing options as it needs. None if none can be dropped."""
    for needed in (), _SIZE, _COLOUR, _SIZE + _COLOUR:
        plain = replace(choice, **{name: getattr(ModelChoice, name) for name in _PREPROCESSING if name not in needed})
        if plain == choice:
            break
        with suppress(Error):
            return open_session(plain, resources, is_logged=False).network
    return None
