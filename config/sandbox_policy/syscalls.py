"""Which system calls a command may make. The runner compiles these tables into its filter."""

# Allowed whatever their arguments. Names that this architecture lacks are passed over.
ALLOWED = frozenset(
    """
    accept accept4 access alarm arch_prctl bind brk cachestat capget capset chdir chown
    clock_getres clock_gettime clock_nanosleep close close_range connect copy_file_range dup dup2
    dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2
    execve execveat exit exit_group faccessat faccessat2 fadvise64 fallocate fchdir fchown fchownat
    fcntl fdatasync fgetxattr flistxattr flock fork fremovexattr fsetxattr fstat fstatfs fsync
    ftruncate futex futex_requeue futex_wait futex_waitv futex_wake futimesat get_mempolicy
    get_robust_list getcpu getcwd getdents getdents64 getegid geteuid getgid getgroups getitimer
    getpeername getpgid getpgrp getpid getppid getpriority getrandom getresgid getresuid getrlimit
    getrusage getsid getsockname getsockopt gettid gettimeofday getuid getxattr inotify_add_watch
    inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents
    io_setup io_submit ioprio_get ioprio_set kill landlock_add_rule landlock_create_ruleset
    landlock_restrict_self lchown lgetxattr link linkat listen listxattr llistxattr lremovexattr
    lseek lsetxattr lstat madvise map_shadow_stack membarrier memfd_create mincore mkdir mkdirat
    mlock mlock2 mlockall mmap mprotect mq_getsetattr mq_notify mq_open mq_timedreceive
    mq_timedsend mq_unlink mremap mseal msgctl msgget msgrcv msgsnd msync munlock munlockall munmap
    nanosleep newfstatat pause pidfd_open pidfd_send_signal pipe pipe2 pkey_alloc pkey_free
    pkey_mprotect poll ppoll prctl pread64 preadv preadv2 prlimit64 pselect6 pwrite64 pwritev
    pwritev2 read readahead readlink readlinkat readv recvfrom recvmmsg recvmsg removexattr rename
    renameat renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending rt_sigprocmask
    rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam
    sched_setscheduler sched_yield select semctl semget semop semtimedop sendfile sendmmsg sendmsg
    sendto set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setitimer setpgid
    setpriority setregid setresgid setresuid setreuid setrlimit setsid setsockopt setuid setxattr
    shmat shmctl shmdt shmget shutdown sigaltstack signalfd signalfd4 splice stat statfs statx
    symlink symlinkat sync sync_file_range syncfs sysinfo tee tgkill time timer_create timer_delete
    timer_getoverrun timer_gettime timer_settime timerfd_create timerfd_gettime timerfd_settime
    times tkill truncate umask uname unlink unlinkat utime utimensat utimes vfork wait4 waitid
    write writev
    """.split()
)

# Call -> the argument that holds a file mode, and the one with open flags that give it meaning.
# mkdir is not here: the kernel clears both set-id bits of its mode.
FILE_MODES: dict[str, tuple[int, int | None]] = {
    "chmod": (1, None),
    "creat": (1, None),
    "fchmod": (1, None),
    "fchmodat": (2, None),
    "fchmodat2": (2, None),
    "mknod": (1, None),
    "mknodat": (2, None),
    "open": (2, 1),
    "openat": (3, 2),
}

# Allowed with some arguments only. A policy can deny them outright, but not widen them.
CHECKED = frozenset(
    {*FILE_MODES, "clone", "ioctl", "personality", "seccomp", "socket", "socketpair", "unshare"}
)

# Runtimes try these and fall back, so they get ENOSYS and no event.
PROBED = frozenset(
    """
    clone3 file_getattr file_setattr getxattrat io_uring_enter io_uring_register io_uring_setup
    listmount listxattrat mbind memfd_secret migrate_pages move_pages name_to_handle_at openat2
    removexattrat set_mempolicy set_mempolicy_home_node setxattrat statmount vmsplice
    """.split()
)

# Allowed by `process.debug`. The kernel keeps them from init, which is not dumpable.
TRACING = frozenset({"process_vm_readv", "process_vm_writev", "ptrace"})

# What `syscalls.allow` cannot hold, and why it is refused.
_NEVER = {
    "reaching into another process": "pidfd_getfd process_vm_readv process_vm_writev ptrace",
    "changing mounts": """fsconfig fsmount fsopen fspick mount mount_setattr move_mount
        open_by_handle_at open_tree open_tree_attr pivot_root umount2""",
    "loading code into the kernel": """bpf delete_module finit_module init_module kexec_file_load
        kexec_load""",
    "joining another namespace": "setns",
    "using the kernel's keyrings": "add_key keyctl request_key",
    "a call whose arguments the filter cannot read": """clone3 io_uring_enter io_uring_register
        io_uring_setup openat2""",
}
NEVER = {name: why for why, names in _NEVER.items() for name in names.split()}

# Calls newer than the libseccomp of supported distributions. From 424 on, every architecture
# shares one numbering.
NUMBERS = {
    "futex_waitv": 449,
    "set_mempolicy_home_node": 450,
    "cachestat": 451,
    "fchmodat2": 452,
    "map_shadow_stack": 453,
    "futex_wake": 454,
    "futex_wait": 455,
    "futex_requeue": 456,
    "statmount": 457,
    "listmount": 458,
    "mseal": 462,
    "setxattrat": 463,
    "getxattrat": 464,
    "listxattrat": 465,
    "removexattrat": 466,
    "open_tree_attr": 467,
    "file_getattr": 468,
    "file_setattr": 469,
}

# TIOCSTI types into a terminal, TIOCLINUX pastes into a console, TIOCSETD loads a line discipline.
TERMINAL_IOCTLS = {0x5412: "TIOCSTI", 0x541C: "TIOCLINUX", 0x5423: "TIOCSETD"}

# CLONE_NEWNS, NEWCGROUP, NEWUTS, NEWIPC, NEWUSER, NEWPID and NEWNET.
NEW_NAMESPACES = 0x7E020000
