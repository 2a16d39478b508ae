"""Hosts that differ from this one, for the command and for the daemons that it starts."""

import pytest

from tests.support import seal

needs_mounts = pytest.mark.skipif(not seal.is_sealed(), reason="needs the right to make a mount namespace")


def on_a_host_where(shell, script):
    """Run the shell's commands in a mount namespace of their own, after `script`."""
    shell.program = ["unshare", "--mount", "bash", "-ec", f'{script}\nexec "$@"', "host", shell.program[-1]]


def shm(size):
    return f"mount -t tmpfs -o size={size} tmpfs /dev/shm"


def infiniband(**states):
    lines = ["mount -t tmpfs tmpfs /sys/class"]
    for device, state in states.items():
        port = f"/sys/class/infiniband/{device}/ports/1"
        lines.append(f"mkdir -p {port}; echo '{state}' > {port}/state")
    return "\n".join(lines)


def said(findings, check, severity):
    """Return the details and fixes of one check's findings of one severity, as one text."""
    found = [each for each in findings if (each["check"], each["severity"]) == (check, severity)]
    return "\n".join(f"{each['detail']} | {each['fix']}" for each in found)
