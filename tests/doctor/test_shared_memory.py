"""Jobs on a node whose /dev/shm is small, or partly someone else's."""

import json
from pathlib import Path

from tests.doctor.hosts import needs_mounts, on_a_host_where, shm
from tests.support.waiting import until

pytestmark = needs_mounts

MIB = 1 << 20

# Prints where the object store is mapped from.
DRIVER = """
import ray
ray.init()
ray.get(ray.put(bytes(1 << 20)))
print(*(line for line in open("/proc/self/maps") if "/plasma" in line))
"""

# Stands in for `ray start`: it notes its flags, and stays.
RAY_START = """
import json, os, signal, sys
def main():
    with open(os.environ["NOTE"], "w") as note:
        json.dump(dict(flag.split("=", 1) for flag in sys.argv if "=" in flag), note)
    signal.pause()
"""


def up_with_shm(shell, size, taken):
    """Start a node, and return the segment of `taken` bytes that someone else has in its /dev/shm."""
    plain = shell.program
    on_a_host_where(shell, f"{shm(size)}; fallocate -l {taken} /dev/shm/nccl-theirs")
    agent = shell.up("--simulate", "1x2")["sim-0"]
    shell.program = plain
    return Path(f"/proc/{agent}/root/dev/shm/nccl-theirs")


def test_with_64_mib_free_jobs_run_and_are_told_the_node_and_both_sizes(shell, minimal_ray):
    theirs = up_with_shm(shell, 96 * MIB, taken=32 * MIB)
    [node] = shell.json("nodes")
    assert (node["state"], node["reason"]) == ("ready", "less than 1 GiB is free in /dev/shm")
    warning = "warning: sim-0 has 64 MiB free in /dev/shm, and 1 GiB is needed for"
    assert f"{warning} NCCL" in shell("run", "true").stderr
    ran = shell("run", "--ray", "--interpreter", minimal_ray, "python", "-c", DRIVER)
    assert f"{warning} this job, so Ray's object store is on disk" in ran.stderr
    assert "/scratch/plasma" in ran.stdout
    assert theirs.stat().st_size == 32 * MIB


def test_two_ray_jobs_stores_fit_together_beside_anothers_segment(shell, minimal_ray, tmp_path):
    up_with_shm(shell, 500 * MIB, taken=200 * MIB)
    shell.write({"ray/__init__.py": "", "ray/scripts/scripts.py": RAY_START})
    notes = [tmp_path / "first", tmp_path / "second"]
    with shell.client() as client:
        for note in notes:
            env = {"PYTHONPATH": str(shell.cwd), "NOTE": str(note)}
            client.submit(["true"], ray=True, interpreter=str(minimal_ray), env=env, cwd=shell.cwd)
    until(lambda: all(note.exists() and note.read_text() for note in notes))
    flags = [json.loads(note.read_text()) for note in notes]
    assert not any("--plasma-directory" in each for each in flags)
    assert 250 * MIB < sum(int(each["--object-store-memory"]) for each in flags) <= 300 * MIB
