from types import SimpleNamespace

import pytest

cores = pytest.importorskip("kvfold.kernels.cpu.cores", exc_type=ImportError)  # `make gpu-check` has no extension

PAIRED = {f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}


@pytest.mark.parametrize(
    ("cpus", "files", "expected"),
    [
        (range(8), {}, 8),
        (range(8), PAIRED, 4),
        ([0, 4, 5], PAIRED, 2),
        (range(8), {"fs/cgroup/cpu.max": "max 100000"}, 8),
        (range(8), {"fs/cgroup/cpu.max": "250000 100000"}, 2),
        (range(8), {"fs/cgroup/cpu.max": "50000 100000"}, 1),
        (range(8), {"fs/cgroup/jobs/cpu.max": "300000 100000", "fs/cgroup/jobs/ours/cpu.max": "max 100000"}, 3),
        (range(8), {"fs/cgroup/other/cpu.max": "100000 100000"}, 8),
        (range(8), {"fs/cgroup/cpu/cpu.cfs_quota_us": "500000", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 5),
        (range(8), {"fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "fs/cgroup/cpu/cpu.cfs_period_us": "100000"}, 8),
        (range(8), {"fs/cgroup/cpu/job/cpu.cfs_quota_us": "300", "fs/cgroup/cpu/job/cpu.cfs_period_us": "100"}, 3),
    ],
)
def test_threads_follow_affinity_topology_and_quota(tmp_path, cpus, files, expected):
    files = {f"sys/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "1:cpu,cpuacct:/job/step\n0::/jobs/ours"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.usable_cores(set(cpus), tmp_path) == expected


@pytest.mark.parametrize(
    ("levels", "expected"), [({"Performance": 4, "Efficiency": 6}, 4), ({"Super": 4, "Performance": 6}, 10), ({}, 10)]
)
def test_a_macs_efficiency_cores_are_not_counted(monkeypatch, levels, expected):
    report = "hw.physicalcpu: 10\n"
    for level, (name, count) in enumerate(levels.items()):
        report += f"hw.perflevel{level}.physicalcpu: {count}\nhw.perflevel{level}.name: {name}\n"
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 10)
    monkeypatch.setattr(cores.subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=report))
    assert cores.available_cores() == expected
