"""The system calls that confined code may make, which seccomp enforces.

One filter is an allow-list, so a call that Linux gains later is refused. A second refuses some uses of allowed calls,
and hands those that start or affect a process to the parent, which decides in `gate`.
"""

import errno
import os
import socket
from functools import cache
from pathlib import Path

import pyseccomp as seccomp
from pyseccomp import ERRNO, MASKED_EQ, NE, Arg

_ALLOWED = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek sendfile copy_file_range
    open openat creat close close_range dup dup2 dup3 fcntl flock ioctl fsync fdatasync ftruncate truncate fadvise64
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents getdents64
    getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr getcwd chdir fchdir
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat symlink symlinkat mknod mknodat
    pipe pipe2 eventfd eventfd2 poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
    signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
    socket socketpair bind listen shutdown sendto recvfrom sendmsg recvmsg getsockname getpeername getsockopt setsockopt
    brk mmap mremap munmap mprotect madvise msync mincore mlock munlock memfd_create membarrier
    mbind get_mempolicy set_mempolicy
    clone fork vfork execve execveat exit exit_group wait4 waitid set_tid_address set_robust_list rseq futex
    arch_prctl prctl restart_syscall sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_getscheduler
    sched_get_priority_max sched_get_priority_min getpriority getcpu
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait sigaltstack kill tkill tgkill
    pause alarm getitimer setitimer nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    getpid getppid gettid getpgid getpgrp getsid getuid geteuid getgid getegid getresuid getresgid getgroups capget
    getrlimit setrlimit prlimit64 getrusage uname sysinfo getrandom
"""
# These do nothing and report success, since build tools fail if they are refused. Landlock cannot keep the first two
# kinds from a user's files, and a process that left its group could not be stopped with the rest.
_IGNORED = "chmod fchmod fchmodat utime utimes utimensat futimesat umask setsid setpgid"
# The parent decides on these.
STARTING = ("clone", "fork", "vfork")
SIGNALLING = ("kill", "tkill", "tgkill")
ADJUSTING = ("prlimit64", "sched_setaffinity")

_REFUSED = ERRNO(errno.EPERM)
# They have the system send a signal to a process of the caller's choice, or make others wait for the caller.
_FCNTLS = {"F_SETOWN": 8, "F_SETSIG": 10, "F_SETOWN_EX": 15, "F_SETLEASE": 1024, "F_NOTIFY": 1026}
# By the type byte of an ioctl: a file's attributes, which need no right to write it, and a socket's owner.
_IOCTL_TYPES = (ord("f"), ord("X"), ord("v"), 0x89, 0x94)
# They would hide a process from its parent, or wake it while it is stopped.
_PRCTLS = {"PR_SET_PDEATHSIG": 1, "PR_SET_DUMPABLE": 4, "PR_SET_PTRACER": 0x59616D61}
_LOW_WORD = 0xFFFFFFFF


@cache
def filters() -> tuple[seccomp.SyscallFilter, seccomp.SyscallFilter]:
    allowing, refusing = seccomp.SyscallFilter(ERRNO(errno.ENOSYS)), seccomp.SyscallFilter(seccomp.ALLOW)
    for name in _ALLOWED.split():
        allowing.add_rule(seccomp.ALLOW, name)
    for name in _IGNORED.split():
        allowing.add_rule(ERRNO(0), name)
    # CUDA listens on a socket of its own. Nothing can connect or accept, and only a datagram needs neither.
    for name in ("socket", "socketpair"):
        refusing.add_rule(_REFUSED, name, Arg(0, NE, socket.AF_UNIX))
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
            refusing.add_rule(_REFUSED, name, Arg(1, MASKED_EQ, 0xF, kind))
    for command in _FCNTLS.values():
        refusing.add_rule(_REFUSED, "fcntl", Arg(1, MASKED_EQ, _LOW_WORD, command))
    for ioctl_type in _IOCTL_TYPES:
        refusing.add_rule(ERRNO(errno.ENOTTY), "ioctl", Arg(1, MASKED_EQ, 0xFF00, ioctl_type << 8))
    for option in _PRCTLS.values():
        refusing.add_rule(_REFUSED, "prctl", Arg(0, MASKED_EQ, _LOW_WORD, option))
    # The parent must be able to measure and remove every folder.
    for name, mode in (("mkdir", 1), ("mkdirat", 2)):
        for right in (0o400, 0o200, 0o100):
            refusing.add_rule(_REFUSED, name, Arg(mode, MASKED_EQ, right, 0))
    for name in (*STARTING, *SIGNALLING):
        refusing.add_rule(seccomp.NOTIFY, name)
    for name in ADJUSTING:
        refusing.add_rule(seccomp.NOTIFY, name, Arg(0, NE, 0))
    return allowing, refusing


def restrict_syscalls() -> int:
    """Limits this process and all that it starts. Gives the descriptor on which the parent must answer."""
    allowing, refusing = filters()
    refusing.load()
    [listener] = (int(each.name) for each in Path("/proc/self/fd").iterdir() if _is_listener(each))
    allowing.load()
    return listener


def number_of(name: str) -> int:
    return int(seccomp.resolve_syscall(seccomp.Arch.NATIVE, name))


def _is_listener(link: Path) -> bool:
    return os.path.lexists(link) and str(link.readlink()) == "anon_inode:seccomp notify"
