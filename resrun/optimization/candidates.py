"""The candidates that `optimize` may try."""

from typing import NamedTuple

USUAL_SIZE, SIZE_STEP, LEAST_SIZE = 224, 16, 64


class Design(NamedTuple):
    """How a candidate is made."""

    model: str | None  # a pretrained model's name, or None for the original
    size: int  # of its images, where the original's are USUAL_SIZE
    images: int = 0  # that fine-tuning sees, over all epochs. With 0, the weights stay as they are
    lr: float = 1  # as a multiple of the default
    freeze: str | None = None

    def size_beside(self, original: int) -> int:
        if self.size == USUAL_SIZE:
            return original
        return min(original, max(LEAST_SIZE, SIZE_STEP * round(self.size * original / USUAL_SIZE / SIZE_STEP)))


# Each list runs roughly from the slowest to the fastest.
UNTRAINED = Design(None, 224), Design(None, 160), Design(None, 128)
STUDENTS = (
    Design(None, 160, 3000),
    Design("resnet18", 224, 8000, 2),
    Design("convnext_tiny", 128, 3500, 1.5),
    Design("convnext_tiny", 112, 3500, 1.5),
    Design("convnext_tiny", 96, 4500, 1.5),
    Design("convnext_atto", 160, 20_000, 2, "layer1"),
    Design("convnext_atto", 128, 24_000, 2, "layer1"),
    Design("mobilenetv3_small_100", 160, 20_000, 2, "none"),
)
# The fastest design that is expected to match a ResNet-50. Past it, a candidate must be shown to be within the limit,
# since the fastest of several noisy estimates is often a lucky one.
USUAL_UNTRAINED, USUAL_STUDENT, USUAL_WITH_MANY = 1, 4, 6
MOST_STUDENTS = 4  # in a search, which then takes under six times as long as training a ResNet-50
LOSS_PER_STEP = 0.02  # a student that is this much further over the limit skips one more design
MANY_IMAGES = 1500  # training images, with or without labels
