"""Reads the limits on host memory: those of cgroups (version 1 or 2), the machine's, and that of /dev/shm."""

import os
import re
from pathlib import Path
from typing import NamedTuple

OOM_COUNTER_FILES = ("memory.events", "memory.oom_control")


class Usage(NamedTuple):
    used_bytes: int
    limit_bytes: int


class _Layout(NamedTuple):
    """The names that one version of cgroups gives to its files and figures."""

    limit: str
    usage: str
    reclaimable: tuple[str, ...]


_LAYOUTS = (
    _Layout("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    _Layout("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def read_figures(path: Path) -> dict[str, int]:
    """A file of the kernel's with a name and a number on each line. Sizes come back in bytes."""
    lines = re.findall(r"^(\w+):?[ \t]+([0-9]+)( kB)?$", path.read_text(errors="replace"), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


class MemoryLimits:
    """Those that apply to this process. `root` is where /proc, /sys and /dev are."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        cgroups = self._own_cgroups()
        self._limited = [
            (folder, names)
            for folder in cgroups
            for names in _LAYOUTS
            if all((folder / name).exists() for name in (names.limit, "memory.stat"))
        ]
        counters = (folder / name for folder in cgroups for name in OOM_COUNTER_FILES)
        self.oom_counter = next(filter(Path.exists, counters), None)

    def _own_cgroups(self) -> list[Path]:
        """The process's memory cgroup and those above it. Slurm and Kubernetes set their limits some levels up."""
        listing = self._root / "proc/self/cgroup"
        rows = [line.split(":", 2) for line in listing.read_text().splitlines()] if listing.exists() else []
        paths = {controller: Path(path) for _, controllers, path in rows for controller in controllers.split(",")}
        own = paths.get("memory", paths.get(""))
        for line in (self._root / "proc/self/mountinfo").read_text(errors="replace").splitlines() if own else ():
            mount, _, source = line.partition(" - ")
            top, mount_point = mount.split()[3:5]
            kind, options = source.split()[0], source.split()[-1].split(",")
            if own and (kind == "cgroup" and "memory" in options if "memory" in paths else kind == "cgroup2"):
                # A container sees only its own part of the tree, and may be told its path in the whole.
                below = own.relative_to(top) if own.is_relative_to(top) else Path()
                return [self._root / mount_point.lstrip("/") / part for part in (below, *below.parents)]
        return []

    def machine(self) -> Usage:
        figures = read_figures(self._root / "proc/meminfo")
        return Usage(figures["MemTotal"] - figures["MemAvailable"], figures["MemTotal"])

    def cgroups(self, below_bytes: int) -> list[Usage]:
        """Those whose limit is lower than `below_bytes`."""
        found = []
        for folder, names in self._limited:
            limit = (folder / names.limit).read_text().strip()
            if limit.isdecimal() and 0 < int(limit) < below_bytes:
                figures = read_figures(folder / "memory.stat")
                cache = sum(figures.get(name, 0) for name in names.reclaimable)
                found.append(Usage(max(int((folder / names.usage).read_text()) - cache, 0), int(limit)))
        return found

    def shared_memory(self) -> Usage | None:
        folder = self._root / "dev/shm"
        if not folder.is_dir() or not (space := os.statvfs(folder)).f_blocks:
            return None
        return Usage((space.f_blocks - space.f_bfree) * space.f_frsize, space.f_blocks * space.f_frsize)


def oom_kills(counter: Path) -> int:
    return read_figures(counter).get("oom_kill", 0)
