"""How many threads to start."""

import os
import sys
from pathlib import Path

import psutil


def available_cores() -> int:
    """The physical cores that this process may use, within its container's CPU quota.

    A core's second hardware thread shares its vector units, so a worker there would only add waiting.
    """
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    return usable_cores(os.sched_getaffinity(0), Path("/sys"), _read(Path("/proc/self/cgroup")))


def usable_cores(cpus: set[int], sysfs: Path, cgroups: str) -> int:
    """`cpus` is the affinity mask, and `cgroups` the text of /proc/self/cgroup."""
    cores = {_read(sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    root = sysfs / "fs/cgroup"
    own = next((Path(line[4:]) for line in cgroups.splitlines() if line.startswith("0::/")), Path())
    quotas = [_read(root / folder / "cpu.max") for folder in (own, *own.parents)]
    quotas.append(f"{_read(root / 'cpu/cpu.cfs_quota_us')} {_read(root / 'cpu/cpu.cfs_period_us')}")  # version 1
    # Rounded down: a thread that overruns the quota freezes all the others until the period ends.
    limits = [int(quota) // int(period) for quota, _, period in (q.partition(" ") for q in quotas) if quota.isdecimal()]
    return max(1, min([len(cores), *limits]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
