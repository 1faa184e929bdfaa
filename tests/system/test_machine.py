import os
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from resrun.engine.budget import Budget
from resrun.errors import UsageError
from resrun.system import machine


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_version_2_limits_of_a_parent_apply(cgroup):
    cgroup({"own": "0::/pod/job\n", "pod/job/cpu.max": "max 100000", "pod/cpu.max": "250000 100000"})
    cgroup({"pod/job/memory.max": "max", "pod/memory.max": "50000000\n"})
    assert (machine.usable_threads(), machine.usable_memory()) == (3, 50_000_000)


def test_version_1_limits_at_a_containers_root_apply(cgroup):
    cgroup({"own": "2:cpu,cpuacct:/docker/1\n1:memory:/docker/1\n", "memory/memory.limit_in_bytes": "60000000"})
    cgroup({"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"})
    assert (machine.usable_threads(), machine.usable_memory()) == (1, 60_000_000)


MB = 10**6


@pytest.fixture
def own_memory(monkeypatch):
    """100 MB are resident, and 30 MB of those are mapped files. The host has plenty."""
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=100 * MB, shared=30 * MB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))


def stat(**megabytes):
    return "".join(f"{name} {size * MB}\n" for name, size in megabytes.items())


@pytest.mark.parametrize(
    ("most", "high", "usable"),
    [(1000 * MB, "max", 620), ("max", 800 * MB, 420), (1000 * MB, 800 * MB, 420), (1000 * MB, 300 * MB, 70)],
)
def test_version_2_leaves_what_others_use_but_not_the_page_cache(cgroup, own_memory, most, high, usable):
    cgroup({"own": "0::/job\n", "job/memory.max": f"{most}\n", "job/memory.high": f"{high}\n"})
    # `file` includes tmpfs, which cannot be dropped. So 450 MB are in use, and 70 MB of those are ours.
    cache = stat(anon=400, file=530, shmem=50, active_file=180, inactive_file=300, slab_reclaimable=20)
    cgroup({"job/memory.current": f"{950 * MB}\n", "job/memory.stat": cache})
    assert machine.usable_memory() == usable * MB
    assert Budget.measure(None, 1, since=100 * MB).limit == pytest.approx(0.85 * max(0, usable - 100) * MB)


def test_version_1_counts_the_cache_of_the_cgroups_below(cgroup, own_memory):
    cache = stat(active_file=1, inactive_file=2, total_active_file=100, total_inactive_file=400)
    cgroup({"own": "1:memory:/pod/job\n", "memory/pod/memory.limit_in_bytes": str(1000 * MB)})
    cgroup({"memory/pod/memory.usage_in_bytes": str(900 * MB), "memory/pod/memory.stat": cache})
    cgroup({"memory/pod/job/memory.limit_in_bytes": "9223372036854771712"})  # no limit
    assert machine.usable_memory() == 670 * MB


def test_a_sibling_that_fills_the_parent_cgroup_leaves_less_than_our_own_limit(cgroup, own_memory):
    cgroup({"own": "0::/pod/job\n", "pod/job/memory.max": str(500 * MB), "pod/job/memory.current": str(70 * MB)})
    assert machine.usable_memory() == 500 * MB
    cgroup({"pod/memory.max": str(1000 * MB), "pod/memory.current": str(870 * MB)})
    assert machine.usable_memory() == 200 * MB


def test_without_a_quota_affinity_decides(cgroup):
    cgroup({"own": "1:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"})
    assert machine.usable_threads() == 16


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("1500MiB", 1500 * 2**20), ("1.5 gb", 15 * 10**8), ("350M", 35 * 10**7), (4096, 4096)],
)
def test_sizes(text, size):
    assert machine.parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "0", "1,5GB", "lots", "nan"])
def test_what_is_no_size(text):
    with pytest.raises(UsageError, match="2GB or 1500MiB"):
        machine.parse_bytes(text)


@pytest.mark.parametrize(
    ("others", "threads"),
    [([range(16)] * 3, 4), ([range(16)] * 2, 5), ([range(16, 32)], 16), ([range(8, 24)], 12), ([range(16)] * 40, 1)],
)
def test_ranks_share_the_cores_that_they_are_not_bound_apart_on(cgroup, monkeypatch, others, threads):
    monkeypatch.setattr(machine, "_neighbours", Counter())
    machine.share_with(map(set, others))
    assert machine.usable_threads() == threads


def test_ranks_share_the_limits_of_the_cgroups_that_they_have_in_common(cgroup, monkeypatch):
    monkeypatch.setattr(machine, "_neighbours", Counter())
    cgroup({"own": "0::/job/other\n", "job/cpu.max": "600000 100000", "job/memory.max": "90000000"})
    other = machine.claims()
    cgroup({"own": "0::/job/task\n", "job/task/memory.max": "50000000"})
    machine.share_with([other])
    assert (machine.usable_threads(), machine.usable_memory()) == (3, 45_000_000)
