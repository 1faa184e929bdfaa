import zipfile

import ml_dtypes
import numpy as np
import pytest

from resrun.errors import ModelError
from resrun.models.formats.table import open_tensors
from resrun.models.formats.torch import layouts
from tests.models.formats.torch.writer import FORMATS, legacy_format, tarred, zip_format, zip_records, zipped

STATE = {"weight": np.arange(1, 7, dtype=np.float32).reshape(2, 3), "bias": np.array([1.5, -2], ml_dtypes.bfloat16)}
RECORDS = zip_records(STATE)


@pytest.fixture
def read(tmp_path):
    def read(contents, name="m.pth"):
        (tmp_path / name).write_bytes(contents)
        tensors = open_tensors(tmp_path / name)
        return {name: tensors.read(name).tolist() for name in tensors.layouts}

    return read


@pytest.mark.parametrize(
    "contents",
    [
        *(write(STATE) for write in FORMATS.values()),
        *(legacy_format(STATE, protocol) for protocol in (1, 4)),
        zipped(zip_records(STATE, protocol=5)),
        zipped(zip_records(STATE, "big")),
        zipped(RECORDS, folder=""),
        zipped({"": b"", "../__MACOSX/._data.pkl": b""} | RECORDS, zipfile.ZIP_DEFLATED, "runs/best/"),
    ],
    ids=len,
)
def test_the_format_is_told_from_the_contents(read, contents):
    assert read(contents, "misnamed.safetensors") == {name: tensor.tolist() for name, tensor in STATE.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_file_is_refused_as_it_opens(tmp_path, name):
    contents = FORMATS[name](STATE)
    first, end = (265, len(contents.rstrip(b"\0"))) if name == "tar" else (15, len(contents))
    for size in (*range(first, end, end // 100), end - 1):
        (tmp_path / "m.pth").write_bytes(contents[:size])
        with pytest.raises(ModelError, match=r"m\.pth is damaged: .*cut short"):
            open_tensors(tmp_path / "m.pth")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (zipped(RECORDS | {"constants.pkl": b""}), r"TorchScript.*torch\.jit\.load"),
        (zipped({"archive_format": b"pt2"}), r"torch\.export\.load"),
        (zipped({"best.pth": zip_format(STATE)}), r"zip archive of archive/best\.pth.*unpack it"),
        (tarred({"best.pth": zip_format(STATE)}), r"tar archive of best\.pth.*unpack it"),
        (zipped(RECORDS, zipfile.ZIP_LZMA), "other than deflate"),
        (zipped(RECORDS | {"byteorder": b"middle"}), "byte order"),
        (zipped(RECORDS | {"data/0": bytes(23)}), "in weight, a storage is larger than its data"),
        (zipped({"data.pkl": RECORDS["data.pkl"]}), "lacks 'data/0'"),
        (zip_format(STATE).replace(STATE["weight"].tobytes(), bytes(24)), "in weight, .*checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_archives_are_named(read, contents, message):
    with pytest.raises(ModelError, match=message):
        read(contents)


@pytest.mark.parametrize(
    ("limit", "name", "message"),
    [
        ("MAX_BYTES", "deflated", "data.pkl"),
        ("MAX_BYTES", "legacy", "pickle"),
        ("MAX_ZIP_DIRECTORY", "zip", "directory"),
    ],
)
def test_limits_of_size(read, monkeypatch, limit, name, message):
    monkeypatch.setattr(layouts, limit, 20_000)
    with pytest.raises(ModelError, match=f"{message} takes over 20,000 bytes"):
        read(FORMATS[name]({f"{n}.weight": np.ones(1) for n in range(400)}))
