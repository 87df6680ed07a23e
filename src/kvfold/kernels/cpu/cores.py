"""How many threads to start."""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from kvfold.cgroups import own_groups, read_setting


def available_cores() -> int:
    """The physical cores that this process may use, within its CPU quota and without a Mac's efficiency cores.

    A core's second hardware thread shares its vector units, so a worker there would only add waiting. So would one on
    an efficiency core, since every stage waits for its last task.
    """
    if sys.platform == "linux":
        return usable_cores(os.sched_getaffinity(0), Path("/"))
    return max(1, (psutil.cpu_count(logical=False) or 1) - _efficiency_cores())


def usable_cores(cpus: set[int], root: Path) -> int:
    """`cpus` is the affinity mask, and `root` the root of the file system."""
    topology = root / "sys/devices/system/cpu"
    limits = [len({read_setting(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})]
    for group in own_groups("cpu", root):
        version_1 = [read_setting(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = read_setting(group / "cpu.max").split() or version_1
        if quota.isdecimal():
            # Rounded down: a thread that overruns the quota freezes all the others until the period ends.
            limits.append(int(quota) // int(period))
    return max(1, min(limits))


def _efficiency_cores() -> int:
    """On a Mac. They are found by name, because a chip's second level of cores may be a fast one too."""
    with suppress(OSError):
        report = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, text=True).stdout
        levels = re.findall(r"(hw\.perflevel\d+)\.name: Efficiency", report)
        counts = dict(re.findall(r"(hw\.perflevel\d+)\.physicalcpu: (\d+)", report))
        return sum(int(counts.get(level, 0)) for level in levels)
    return 0
