"""CRC-32s of tensors, which tell whether two copies of a model's weights are the same."""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


def checksum(tensor: "NDArray[Any]") -> int:
    return zlib.crc32(tensor.reshape(-1).view("u1").data)


def checksums(tensors: Mapping[str, "NDArray[Any]"]) -> dict[str, int]:
    return {name: checksum(tensors[name]) for name in sorted(tensors)}
