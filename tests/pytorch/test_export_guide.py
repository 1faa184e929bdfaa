import shutil

import numpy as np
import pytest

from resrun.data.images.preprocessing import FITS
from tests.export_guide import GUIDE, export_as_in_the_guide, raw_photos
from tests.test_docs import blocks

pytestmark = pytest.mark.pytorch


@pytest.mark.parametrize("fit", FITS)
def test_the_guides_python_gives_resruns_answer_from_a_raw_photo(torch, shared_data, capsys, fit):
    model, ((_, program),) = export_as_in_the_guide(fit), blocks(GUIDE, "python")
    for photo in raw_photos(shared_data):
        (result,) = model.classify(photo, topk=5, exact_jpeg=True, min_probability=0.8)
        shutil.copy(photo, "cat.jpg")
        exec(program, names := {})
        indices, expected = zip(*((each.index, each.probability) for each in result.predictions), strict=True)
        np.testing.assert_allclose(names["probabilities"][list(indices)], expected, atol=1e-4)
        assert capsys.readouterr().out == f"{'unsure' if result.unsure else result.predictions[0].label}\n"
