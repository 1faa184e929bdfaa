import ctypes
import sys
from types import SimpleNamespace

import pytest

from resrun.kernels import isa
from resrun.system import cores
from resrun.system.cores import Cores


@pytest.fixture
def described(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "DEVICES", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")

    def read(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cores.host_cores.__wrapped__()

    return read


def cpu(number, first, second, siblings, sharing):
    files = {"topology/thread_siblings_list": siblings}
    caches = (1, "Data", first, siblings), (1, "Instruction", 16, siblings), (2, "Unified", second, sharing)
    for index, (level, kind, size, users) in enumerate(caches):
        own = {"level": level, "type": kind, "size": f"{size}K", "shared_cpu_list": users}
        files |= {f"cache/index{index}/{name}": text for name, text in own.items()}
    return {f"system/cpu/cpu{number}/{name}": text for name, text in files.items()}


def test_siblings_share_a_second_cache(described):
    files = {"system/cpu/online": "0-15"} | cpu(0, 32, 1024, "0,8", "0,8") | cpu(15, 32, 1024, "7,15", "7,15")
    assert described(files) == Cores(32 << 10, 512 << 10, 2, 1)


def test_a_hybrid_cpu_is_described_by_its_least_favoured_thread(described):
    files = {"system/cpu/online": "0-19", "cpu_atom/cpus": "12-19"}
    files |= cpu(0, 48, 1280, "0-1", "0-1") | cpu(19, 32, 2048, "19", "16-19")
    assert described(files) == Cores(32 << 10, 512 << 10, 2, 0.5)


def test_arm_gives_each_cores_capacity(described):
    files = {"system/cpu/online": "0-7", "system/cpu/cpu0/cpu_capacity": 256, "system/cpu/cpu7/cpu_capacity": 1024}
    assert described(files) == Cores(slowest=0.25)


def test_a_system_that_says_nothing_gets_the_defaults(described):
    assert described({}) == Cores()


def test_blocks_follow_the_cache_within_bounds():
    assert [Cores(second_cache=size << 10).fitted(36) for size in (64, 512, 1024, 16384)] == [18, 36, 72, 144]


@pytest.mark.parametrize(
    ("platform", "offered", "expected"),
    [
        ("linux", {}, ("portable", "portable")),
        ("linux", {16: 1 << 20}, ("sdot", "portable")),
        ("linux", {16: 1 << 20, 26: 3 << 13}, ("i8mm", "bfdot")),
        ("darwin", {"hw.optional.arm.FEAT_DotProd": 1}, ("sdot", "portable")),
    ],
)
def test_arms_features_come_from_the_system(monkeypatch, platform, offered, expected):
    monkeypatch.setattr(isa, "is_arm", lambda: True)
    isa.host_features()  # LLVM is loaded before the system changes
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(cores, "_sysctl", lambda name: offered.get(name, 0))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=lambda entry: offered.get(entry, 0)))
    assert (isa.dot_products("neon")[0], isa.bfloat16_dot_products("neon")[0]) == expected
