"""A network namespace with only loopback, for programs that may listen or call more widely than told.

    python harness/network.py COMMAND...

It needs only the standard library, because a process that has threads cannot enter a user namespace.
"""

import ctypes
import fcntl
import functools
import os
import pwd
import socket
import struct
import subprocess
import sys
from pathlib import Path

_NEW_USER, _NEW_NETWORK = 0x1000_0000, 0x4000_0000  # CLONE_NEWUSER, CLONE_NEWNET
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
_INSIDE = "HARNESS_OWN_NETWORK"


def is_in_own_network() -> bool:
    return _INSIDE in os.environ


@functools.cache
def can_have_own_network() -> bool:
    """Found by trying, since some systems grant the namespace and then no rights within it."""
    trial = [sys.executable, "-P", __file__, sys.executable, "-c", ""]
    return sys.platform == "linux" and subprocess.run(trial, capture_output=True).returncode == 0


def in_own_network(command: list[str]) -> list[str]:
    """A command line that runs `command` in a new namespace, or plainly where none is allowed."""
    return [sys.executable, "-P", __file__, *command] if can_have_own_network() else command


def restart_in_own_network() -> None:
    """For a script to call first, once it has downloaded what it needs. Returns if it cannot or need not."""
    if not is_in_own_network() and can_have_own_network():
        sys.stdout.flush()
        os.execv(sys.executable, in_own_network([sys.executable, *sys.orig_argv[1:]]))


def _enter() -> None:
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_NEW_NETWORK):
        user, group = os.geteuid(), os.getegid()
        if unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "no network namespace is allowed")
        # Only one user can be mapped. Were it root, PostgreSQL would have nobody to run as.
        Path("/proc/self/uid_map").write_text(f"{user or pwd.getpwnam('nobody').pw_uid} {user} 1")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ[_INSIDE] = "1"


if __name__ == "__main__":
    _enter()
    os.execvp(sys.argv[1], sys.argv[1:])
