"""What /metrics tells Prometheus."""

from functools import cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from resrun.server.limits import Load


class Metrics:
    def __init__(self, load: Load, digest: str) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter("resrun_requests", "Requests answered.", ["route", "status"], registry=registry)
        seconds = Histogram("resrun_request_seconds", "From headers to answer.", ["route"], registry=registry)
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)  # `labels` is slow
        sizes = 1, 2, 3, 4, 8, 16, 32, 64
        self.batches = Histogram("resrun_batch_size", "Images in each batch.", buckets=sizes, registry=registry)
        Gauge("resrun_queue_images", "Images in flight.", registry=registry).set_function(lambda: load.images)
        Gauge("resrun_queue_bytes", "Memory held for requests.", registry=registry).set_function(lambda: load.bytes)
        self._reloads = Counter("resrun_reloads", "Reloads of the model.", ["outcome"], registry=registry)
        self._model = Info("resrun_model", "The model that is served.", registry=registry)
        self._model.info({"digest": digest})

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, status).inc()
        self._seconds(route).observe(seconds)

    def count_reload(self, succeeded: bool, digest: str) -> None:
        self._model.info({"digest": digest})
        self._reloads.labels("succeeded" if succeeded else "failed").inc()
