"""Show the caps where programs look as they size their heaps and their thread pools."""

import math
from collections.abc import Iterator, Set

from sandbox_policy.sealed import Limits
from sandbox_runner.plan.mounts import Mount

CGROUPS, CPUS = "/sys/fs/cgroup", "/sys/devices/system/cpu"
_READ = ("memory", "cpu", "cpuacct", "cpuset")  # A JVM heeds none of v1's unless it finds all.
_WHOLE = ("MemTotal", "MemFree", "MemAvailable", "CommitLimit")


def cgroups(memberships: str, lent: Set[str], memory: int) -> Iterator[Mount]:
    """`memberships` is /proc/self/cgroup, and `lent` the controllers in which the run has its own.

    Go and Java take a cgroup's place from the table of mounts. So a hierarchy in which the run has
    no cgroup is mounted too, and then covered: what lies in it is the host's.
    """
    hierarchies = [line.split(":")[1] for line in memberships.splitlines()]
    places = {}
    for options in hierarchies:
        if names := [name for name in _READ if name in options.split(",")]:
            places[f"{CGROUPS}/{names[0]}"] = options
    if "" in hierarchies and f"{CGROUPS}/memory" not in places:
        places = {CGROUPS: ""}
    for path, options in places.items():
        names = (options or "memory,cpu").split(",")
        yield Mount("cgroup", path, text=options)
        if lent.isdisjoint(names):
            yield Mount("blank", path)
            files = ("limit_in_bytes", "soft_limit_in_bytes") if options else ("max", "high")
            for name in files if "memory" in names else ():
                yield Mount("file", f"{path}/memory.{name}", text=f"{memory}\n")


def meminfo(hosts: str, memory: int) -> Iterator[Mount]:
    """The host's /proc/meminfo, as that of an idle machine whose memory is the cap."""
    rows = [line.split() for line in hosts.splitlines()]
    if rows and memory >> 10 < int(rows[0][1]):
        lines = (
            " ".join([name, str(memory >> 10 if name[:-1] in _WHOLE else 0).rjust(15), *unit])
            for name, _, *unit in rows
        )
        yield Mount("file", "/proc/meminfo", text="\n".join(lines) + "\n")


def cpus(limits: Limits, lent: Set[str], usable: int) -> int | None:
    """How many CPUs to show, if a cap leaves fewer than are `usable`."""
    count = math.ceil(limits.cpu)
    return count if "cpu" in lent and count < usable else None


def variables(count: int | None, unseen_memory: int | None) -> dict[str, str]:
    """For what reads no file. To pin the sandbox to some CPUs would leave it waiting for those."""
    # nproc, OpenMP and BLAS heed the first.
    env = dict.fromkeys(("OMP_NUM_THREADS", "PYTHON_CPU_COUNT"), str(count)) if count else {}
    if unseen_memory:  # Unlike -Xmx, this gives way to the program's own -Xms and -Xmx.
        env["JAVA_TOOL_OPTIONS"] = f"-XX:ErgoHeapSizeLimit={unseen_memory // 2}"
    return env
