"""Becomes a container's first process: this machine's files under a new root, with the pod's volumes at their paths."""

import ctypes
import json
import os
import signal
import socket
import sys

READ_ONLY, REMOUNT, BIND, RECURSIVE = 1, 32, 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, flags, kind=None):
    if libc.mount(source.encode(), target.encode(), kind, flags, None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def bind(source, path, read_only=False):
    if os.path.isdir(source):
        os.makedirs(root + path, exist_ok=True)
    else:
        open(root + path, "a").close()
    mount(source, root + path, BIND | RECURSIVE)
    if read_only:
        mount("none", root + path, BIND | REMOUNT | READ_ONLY)


os.dup2(1, 2)  # Only now: what `unshare` says of a killed child is not the container's output.
root, hostname, mounts, *command = sys.argv[1:]
mount("none", root, 0, b"tmpfs")
for entry in os.scandir("/"):
    if entry.is_symlink():
        os.symlink(os.readlink(entry.path), root + entry.path)
    elif entry.is_dir() and entry.name not in ("mnt", "data"):  # These are free for volumes.
        bind(entry.path, entry.path)
for each in json.loads(mounts):
    bind(*each)
socket.sethostname(hostname)
os.chroot(root)
os.chdir("/")
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
os.execvp(command[0], command)
