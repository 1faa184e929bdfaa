import io

import numpy as np
from PIL import Image

from resrun.data.images.copies import HASH, originals, picture_hash


def hashes(pictures):
    return np.frombuffer(b"".join(picture_hash(np.asarray(each.resize((224, 224)))) for each in pictures), HASH)


def test_shrunk_copies_are_found_among_other_pictures():
    rng = np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).resize((400, 400)) for _ in range(200)]
    for picture in pictures[:30]:
        picture.resize((130, 130)).save(file := io.BytesIO(), "JPEG", quality=60)
        pictures.append(Image.open(file))
    assert originals(hashes(pictures)).tolist() == [*range(200), *range(30)]


def test_colour_tells_plain_pictures_apart():
    plain = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue", "red", "white")]
    assert originals(hashes(plain * 500)).tolist() == [0, 1, 0, 3] * 500
