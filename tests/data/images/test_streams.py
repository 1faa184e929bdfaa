import io
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest

import resrun
from resrun.errors import ImageError
from tests.data.images.pictures import encode, exif, scene, shown, write


def kinds(data):
    async def read_later():
        return data

    trickle, written = io.BytesIO(data), io.BytesIO()
    written.write(data)
    unseekable = SimpleNamespace(read=lambda size: trickle.read(min(size, 100)))
    upload = SimpleNamespace(read=read_later, file=io.BytesIO(data), filename="a.jpg")
    return data, bytearray(data), memoryview(data), written, written, unseekable, upload


@pytest.mark.parametrize("form", ["JPEG", "PNG", "TIFF", "HEIC"])
def test_every_kind_decodes_as_the_path(tmp_path, form):
    if form == "HEIC":
        pillow_heif.from_pillow(scene()).save(file := io.BytesIO())
    data = file.getvalue() if form == "HEIC" else encode(scene().resize((640, 480)), form, exif=exif(6))
    path = write(tmp_path, data)
    model = resrun.create(resrun.nn.Sequential(resrun.nn.Flatten(), resrun.nn.Linear(768, 2)), image_size=16)
    for source in kinds(data):
        assert np.array_equal(model.preprocess(source), model.preprocess(path))


def test_files_may_be_closed_and_buffers_reused_at_once(tiny_file, pictures):
    model, paths = resrun.load(tiny_file), sorted(pictures.glob("*.*"))

    def opened():
        for path in paths:
            with path.open("rb") as file:
                yield file

    def refilled(buffer):
        for path in paths:
            buffer[:] = path.read_bytes()
            yield buffer

    want = [result.predictions for result in model.classify(paths)]
    assert [result.predictions for result in model.classify(opened())] == want
    assert [result.predictions for result in model.classify(refilled(bytearray()))] == want
    assert [future.result().predictions for future in list(map(model.submit, opened()))] == want


def test_a_file_that_cannot_be_read_says_why(pictures):
    with open(pictures / "a.png") as file, pytest.raises(ImageError, match=r'a.png: .*text mode.*"rb"'):
        shown(file)
    with open(pictures / "a.png", "rb") as file:
        assert np.array_equal(shown(file), shown(pictures / "a.png"))
    with pytest.raises(ImageError, match="closed"):
        shown(file)
