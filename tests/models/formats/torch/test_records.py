import os
import zlib

import numpy as np
import pytest

from resrun.models.formats.open_file import Damaged, OpenFile
from resrun.models.formats.torch import records
from resrun.models.formats.torch.pickles import TooLarge
from resrun.models.formats.torch.records import Record

DATA = np.random.default_rng(0).integers(0, 4, 50_000, np.uint8).tobytes() + bytes(50_000)
DEFLATED = zlib.compress(DATA, wbits=-15)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "file").write_bytes(DEFLATED)
    return OpenFile(tmp_path / "file")


def read(record, start, size):
    record.read_into(memoryview(out := bytearray(size)), start)
    return out


def test_inflating_restarts_near_the_bytes_wanted(file, monkeypatch):
    for name, size in {"CHUNK": 1000, "_DEFLATED_CHUNK": 100, "_RESTART_SPACING": 4000}.items():
        monkeypatch.setattr(records, name, size)
    record = Record(file, 0, len(DATA), len(DEFLATED), zlib.crc32(DATA))
    read(record, 0, 1)
    reads, file_read = [], file.read
    monkeypatch.setattr(file, "read", lambda *where: reads.append(where) or file_read(*where))
    for start in 99_990, 3995, 48_000, 47_999, 72_000:
        reads.clear()
        assert read(record, start, 10) == DATA[start : start + 10]
        assert len(reads) < 25


@pytest.mark.parametrize(("size", "deflated_size"), [(len(DATA) + 1, len(DEFLATED)), (len(DATA), 100)])
def test_deflated_data_that_ends_early(file, size, deflated_size):
    with pytest.raises(Damaged, match="cut short"):
        read(Record(file, 0, size, deflated_size), 0, size)


def test_a_stream_sets_no_memory_aside_for_a_false_length(file):
    assert Record(file, 0, file.size).stream(1 << 20, "it").read(1 << 62) == DEFLATED
    with pytest.raises(TooLarge):
        Record(file, 0, 1 << 60, file.size).stream(1 << 20, "it").read(1 << 50)


def test_a_system_without_pread(file, monkeypatch):
    monkeypatch.delattr(os, "pread", raising=False)
    assert file.read(5, 10) == DEFLATED[5:15]
