"""The pretrained models that tests use. Each is downloaded once, into the user's Hugging Face cache."""

from functools import cache

from resrun.errors import ModelError
from resrun.models.families.table import MODELS
from resrun.models.formats import hub
from resrun.models.sources import WEIGHTS_FILE, open_network
from tests.conftest import skip_or_fail

HUB_MODELS = ("resnet18", "resnet50", "microsoft/resnet-50")


@cache
def _download_failure(name):
    """Only a failed download excuses a test. A model that arrives and does not open is a bug."""
    repo = MODELS[name].hub_id if name in MODELS else name
    try:
        for filename in "config.json", WEIGHTS_FILE:
            hub.fetch(repo, filename, progress=False)
    except ModelError as error:
        return f"needs {repo}: {error}"
    return None


def require_model(name):
    """Return `name` once its weights are in the cache. Skips if they cannot be had, but fails in CI."""
    if reason := _download_failure(name):
        skip_or_fail(reason)
    return name


def pretrained(name):
    return open_network(require_model(name), progress=False)
