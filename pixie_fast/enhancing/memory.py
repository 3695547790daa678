"""How much memory this process may still take."""

import re
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of Linux's control groups: the folder, the limit, the use, and how the file cache is named.
VERSIONS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def available() -> int:
    """In bytes, within the machine and any container. Past it, Linux kills the process without a word."""
    import psutil

    return min([psutil.virtual_memory().available, *left_in_groups()])


def left_in_groups() -> list[int]:
    """In this process's control group, and each above it. The file cache gives way, so it counts as free."""
    left = []
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        for mount, limit, use, prefix in (VERSIONS[x] for x in controllers.split(",") if x in VERSIONS):
            own = Path(name.lstrip("/"))
            for group in (CGROUPS / mount / folder for folder in (own, *own.parents)):
                if (group / limit).exists() and (most := (group / limit).read_text().strip()) != "max":
                    counts = (group / "memory.stat").read_text() if (group / "memory.stat").exists() else ""
                    cache = sum(map(int, re.findall(rf"^{prefix}(?:in)?active_file (\d+)", counts, re.MULTILINE)))
                    left.append(int(most) - int((group / use).read_text()) + cache)
    return left
