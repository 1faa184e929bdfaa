"""`resrun verify`."""

import numpy as np

from resrun.data.images.loader import load_pixels
from resrun.engine.verify import LayerCheck, compare
from resrun.jobs.opening import log_model, open_session, runtime_of
from resrun.jobs.requests import Verify
from resrun.models.sources import fresh_network
from resrun.runtime.session import Session


def verify(request: Verify) -> list[LayerCheck]:
    if request.fresh:
        network = fresh_network(request.model.model, image_size=request.model.image_size)
        log_model(request.model, network)
        session = Session(network, runtime_of(request.resources))
    else:
        session = open_session(request.model, request.resources)
    network, seen = session.network, session.network.preprocessing
    noise = np.random.default_rng(0).integers(0, 256, (seen.resize, seen.resize, 3), np.uint8)
    if request.image is None and len(seen.mean) not in (1, 3):  # no picture has these channels
        x = np.random.default_rng(0).standard_normal((1, *seen.shape), np.float32)
    else:
        x = seen.normalize(load_pixels(noise if request.image is None else request.image, seen)[None])
    runtime = session.runtime
    return list(compare(network.graph, network.weights, session.backend, x, runtime.threads, runtime.bfloat16))
