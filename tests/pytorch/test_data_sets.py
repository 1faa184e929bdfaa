import numpy as np
import pytest

import resrun
from tests.training.stripes import CLASSES

pytestmark = pytest.mark.pytorch


def test_pytorchs_data_sets_train_as_arrays_do(torch, start_file):
    x, y = np.random.default_rng(0).integers(0, 256, (30, 32, 32, 3), np.uint8), np.arange(30) % 3
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    indexed = torch.utils.data.TensorDataset(*tensors)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(*tensors, strict=True)

        def __len__(self):
            return len(x)

    expected = resrun.train((x, np.array(CLASSES)[y]), start_file, epochs=1).model
    for data in tensors, indexed, Stream():
        model = resrun.train(data, start_file, epochs=1, class_names=CLASSES).model
        assert model.classes == CLASSES
        np.testing.assert_equal(model.state_dict(), expected.state_dict())
    normalised = torch.utils.data.TensorDataset(torch.zeros(30, 3, 32, 32, requires_grad=True), tensors[1])
    for data in torch.utils.data.DataLoader(indexed, 4), normalised:
        with pytest.raises(resrun.UsageError, match="no transform that batches or normalises"):
            resrun.train(data, start_file)
