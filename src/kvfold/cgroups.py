"""Linux's control groups, through which containers, systemd and Slurm limit a process."""

from pathlib import Path


def own_groups(controller: str, root: Path) -> list[Path]:
    """The folders of this process's groups and of all their ancestors, in versions 1 and 2. Each may set a limit.

    `root` is the root of the file system. Some folders may not exist: a container has its own group at the top.
    """
    folders = []
    for line in read_setting(root / "proc/self/cgroup").split("\n"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):  # version 2 names no controller
            top, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            folders += [top / each for each in (own, *own.parents)]
    return folders


def read_setting(path: Path) -> str:
    """The text of one of the kernel's files, or nothing if it is not there."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
