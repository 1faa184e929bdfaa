"""On a simulated CPU with AMX, whose system calls are recorded."""

from types import SimpleNamespace

import pytest

import resrun
from resrun.kernels import isa, library
from resrun.runtime import settings
from resrun.system import cores
from tests.commands import call
from tests.models.tiny import BASIC, tiny_network
from tests.quantization.lively import X, lively_state


@pytest.fixture(scope="module")
def int8_network():
    return resrun.load(lively_state(BASIC)).quantize(X)._session.network


@pytest.fixture
def linux(monkeypatch):
    def arch_prctl(code, argument):
        if code == 0x1021:  # ARCH_GET_XCOMP_SUPP
            argument._obj.value = 0x602E7  # a Sapphire Rapids' state components
            return True
        system.requests.append((code, argument.value))
        return system.grants

    system = SimpleNamespace(requests=[], grants=True)
    features = "+avx512f +avx512bw +avx512vnni +avx512bf16 +amx-int8 +amx-bf16"
    monkeypatch.setattr(cores, "_arch_prctl", arch_prctl)
    monkeypatch.setattr(isa, "host_features", features.split)
    monkeypatch.setattr(isa, "is_arm", lambda: False)
    for name in isa.OVERRIDE, isa.DOT_OVERRIDE, isa.BFLOAT16_DOT_OVERRIDE:
        monkeypatch.delenv(name, raising=False)
    return system


def chosen(network, precision):
    runtime = settings.Runtime(1, None, "CPU", precision)
    record = runtime.inference_backend(network.graph, network.weights, runtime.budget())._isa
    return record.dot, record.bfloat16_dot


def test_float32_and_info_request_nothing(linux):
    assert "avx512, amx" in call("info").out
    chosen(tiny_network(), "float32")
    assert linux.requests == []


@pytest.mark.parametrize(("grants", "ways"), [(True, ("amx", "amx")), (False, ("vnni", "portable"))])
def test_int8_and_bfloat16_request_it_and_do_without_if_denied(int8_network, linux, grants, ways, monkeypatch):
    linux.grants = grants
    assert chosen(int8_network, None) == chosen(tiny_network(), "bfloat16") == ways
    monkeypatch.setattr("resrun.engine.training.CpuTraining", lambda graph, learning, target, memory: target.isa)
    assert settings.Runtime(1, None, "CPU", "bfloat16").training_backend(None, None, []).bfloat16_dot == ways[1]
    assert linux.requests == [(0x1023, 18)] * 3  # ARCH_REQ_XCOMP_PERM, for the tiles' data


def test_its_kernels_never_load_without_it(linux, monkeypatch):
    linux.grants = False
    monkeypatch.setattr(library, "_LOADED", {})
    with pytest.raises(resrun.Error, match="permission to use AMX"):
        library.load_library("int8-amx", isa.current_isa())
