import argparse
import io
import pickle
import sys
from collections import OrderedDict

import pytest

from resrun.models.formats.open_file import Damaged
from resrun.models.formats.torch import pickles
from resrun.models.formats.torch.pickles import PickleReader, TooLarge


def load(contents):
    return PickleReader().load(io.BytesIO(contents))


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_comes_back(protocol):
    shared = [1, -300, 70_000, 2**40, 1.5, None, True, "é"]
    value = {"a": shared, "b": (shared, (), (1,), (1, 2, 3, 4)), "c": OrderedDict(x={"y": []})}
    assert load(pickle.dumps(value | {7: 8, (1, 2): "dropped"}, protocol)) == value | {"7": 8}


def test_nothing_is_imported_or_called():
    call = load(pickle.dumps(argparse.Namespace(lr=1)))
    assert (call.function, call.state) == ("argparse.Namespace", {"lr": 1})
    assert load(b"cthis\ns\n)R.").function == "this.s"
    assert "this" not in sys.modules


def test_deep_nesting_is_neither_hashed_nor_walked():
    assert load(b"})" + b"\x85" * 100_000 + b"Ns.") == {}


@pytest.mark.parametrize("contents", [b"", b"N", b".", b"Nr\xff\xff\xff\xff.", b"h\x01.", b"Nt.", b"}(Nu.", b"\x97."])
def test_a_broken_pickle(contents):
    with pytest.raises(Damaged):
        load(contents)


def test_copies_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_INSTRUCTIONS", 1000)
    setup, copy = b"ccollections\nOrderedDict\nq\x00(" + b"N" * 100 + b"l\x85q\x01", b"h\x00h\x01R"
    load(setup + copy + b".")
    for contents in setup + copy * 20 + b".", b"N" * 1000 + b".":
        with pytest.raises(TooLarge, match="over 1,000 instructions"):
            load(contents)
