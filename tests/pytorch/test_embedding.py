import numpy as np
import pytest

import resrun
from tests.graphs import assert_close

pytestmark = pytest.mark.pytorch


def test_features_are_what_pytorchs_classifier_reads(torch, twin, shared_data):
    paths = sorted((shared_data / "photos" / "113").iterdir())[:3]
    net = twin.load("resnet18")
    net.fc = torch.nn.Identity()
    with torch.no_grad():
        expected = net(torch.from_numpy(np.stack([twin.preprocess(path) for path in paths]))).numpy()
    assert_close(resrun.load("resnet18").embed(paths, exact_jpeg=True), expected, 1e-4)
