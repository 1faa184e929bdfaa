"""Ctrl-C at a chosen point of a command that runs in this process."""

from itertools import islice
from unittest import mock

from resrun.jobs.sinks.delivery import Delivery


def interrupted_after(images):
    deliver = Delivery.deliver

    def cut_short(results):
        yield from islice(results, images)
        raise KeyboardInterrupt

    return mock.patch.object(Delivery, "deliver", lambda self, results, *rest: deliver(self, cut_short(results), *rest))
