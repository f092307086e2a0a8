import os

import pytest

from buildkit.target.host import default_jobs
from tests.support.projects import write_tree

GB = 1 << 30
V1, V2 = "4:memory:/job\n3:cpu,cpuacct:/job\n", "0::/slice/job\n"


@pytest.mark.parametrize(
    ("groups", "limits", "jobs"),
    [
        (V2, {"slice/job/cpu.max": "max 100000", "slice/job/memory.max": "max"}, 64),
        (V2, {"slice/job/cpu.max": "250000 100000"}, 3),
        (V2, {"slice/cpu.max": "400000 100000"}, 4),
        (V2, {"memory.max": 5 * GB}, 5),
        (V2, {"slice/job/memory.max": GB // 2}, 1),
        (V1, {"cpu/job/cpu.cfs_quota_us": 600000, "cpu/job/cpu.cfs_period_us": 100000}, 6),
        (V1, {"cpu/job/cpu.cfs_quota_us": -1, "cpu/job/cpu.cfs_period_us": 100000}, 64),
        (V1, {"memory/memory.limit_in_bytes": 7 * GB}, 7),
    ],
)
def test_jobs_respect_control_groups(tmp_path, monkeypatch, groups, limits, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    files = {f"sys/fs/cgroup/{name}": str(value) for name, value in limits.items()}
    assert default_jobs(1024, write_tree(tmp_path, files | {"proc/self/cgroup": groups})) == jobs


def test_jobs_respect_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    write_tree(tmp_path, {"proc/meminfo": "MemAvailable:    8388608 kB\n"})
    assert default_jobs(2048, tmp_path) == 4
