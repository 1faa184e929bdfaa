"""What the tests of docs/exporting.md share: a trained model, its export as the guide makes it, and raw photos."""

from pathlib import Path

from PIL import Image

import resrun
from tests.commands import call
from tests.hub_models import require_model
from tests.test_docs import ROOT, blocks

GUIDE = ROOT / "docs/exporting.md"


def export_as_in_the_guide(fit):
    resrun.load(require_model("resnet18"), fit=fit).save("model.safetensors")
    ((_, command),) = blocks(GUIDE, "sh")
    assert call(*command.split()[1:]).status == 0
    return resrun.load("model.safetensors")


def raw_photos(shared_data):
    """Wide ones, and one that a camera stored on its side."""
    photos = sorted((shared_data / "flowers").rglob("*.jpg"))[::200]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photos[0]).resize((1500, 2000)).rotate(90, expand=True).save("turned.jpg", exif=exif)
    return [*photos, Path("turned.jpg").absolute()]
