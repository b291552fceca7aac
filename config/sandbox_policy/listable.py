"""Which system calls a policy may list, to allow or to deny."""

from sandbox_policy.errors import PolicyError
from sandbox_policy.syscalls import ALLOWED, CHECKED, NEVER, PROBED, TRACING

# The rest of x86-64's and AArch64's calls: refused unless a policy allows them.
OTHERS = frozenset(
    """
    _sysctl acct adjtimex afs_syscall chroot clock_adjtime clock_settime create_module epoll_ctl_old
    epoll_wait_old fanotify_init fanotify_mark get_kernel_syms get_thread_area getpmsg ioperm iopl
    kcmp lookup_dcookie modify_ldt nfsservctl perf_event_open process_madvise process_mrelease
    putpmsg query_module quotactl quotactl_fd reboot remap_file_pages security set_thread_area
    setdomainname sethostname settimeofday swapoff swapon sysfs syslog tuxcall uselib userfaultfd
    ustat vhangup vserver
    """.split()
)

# Init runs under the filter too, and cannot start a command or report on it without these.
NEEDED = frozenset(
    """
    brk chdir clone close close_range dup2 dup3 epoll_ctl epoll_pwait epoll_wait execve exit_group
    fcntl fstat futex getdents64 getpid ioctl kill lseek mmap mprotect munmap newfstatat openat
    pipe2 poll ppoll read recvfrom recvmsg rt_sigaction rt_sigprocmask rt_sigreturn sendmsg sendto
    getpgid getsid mremap pselect6 select set_robust_list setpgid setsid stat statfs vfork wait4
    prlimit64 waitid write
    """.split()
)


def allowable(name: str) -> str:
    """`name`, if `process.syscalls.allow` can hold it. Otherwise a PolicyError."""
    if name in TRACING:
        cause = f"{name} cannot be listed: {NEVER[name]} stays refused without process.debug"
        raise PolicyError(cause, "remove it from the list, and write `debug: true` under process")
    if _known(name) in NEVER:
        why = f"{NEVER[name]} stays refused"
    elif name in CHECKED:
        why = "it is allowed already, and the checks on its arguments stay"
    else:
        return name
    raise PolicyError(f"{name} cannot be listed: {why}", "remove it from the list")


def deniable(name: str) -> str:
    """The same, for `process.syscalls.deny`."""
    if _known(name) in NEEDED:
        raise PolicyError(f"without {name}, no command can be started", "remove it from the list")
    return name


def _known(name: str) -> str:
    names = ALLOWED.union(CHECKED, PROBED, NEVER, OTHERS)
    if name in names:
        return name
    import difflib  # noqa: PLC0415

    near = difflib.get_close_matches(name, names, 1)
    raise PolicyError(
        f"{name!r} is not a system call",
        f"write {near[0]}" if near else "spell it as syscalls(2) does",
    )
