"""Real cgroups, of whichever version this machine has, under a service account."""

import psutil

from tests.accounts.host import UIDS
from tests.support.shell import alive, kill
from tests.support.waiting import until


def values(cgroups, *names):
    return [file.read_text().split()[0] for top in cgroups for name in names for file in top.glob(f"*/job/{name}")]


def leftovers(cgroups):
    return [each for top in cgroups for each in top.iterdir() if each.is_dir()]


def test_job_over_its_memory_is_reported_as_such_and_its_neighbour_runs_on(limited_host, cgroups):
    admin = limited_host.admin
    neighbour = admin.running("--cpus", "0.5", "--", "sleep", "600")
    assert psutil.Process(neighbour.workers[0].pid).uids().real == UIDS["trainer"]
    assert values(cgroups, "cpu.max", "cpu.cfs_quota_us") == ["50000"]

    job = admin.submit("--memory", "64MiB", "--", "python", "-c", "print('last words'); b'x' * (256 << 20)")
    with admin.client() as client:
        failure = client.wait(job).failure
        assert (failure.code, failure.exit_code, failure.last_lines) == ("out_of_memory", 137, "last words")
        assert "64" in failure.message
        assert "--memory" in failure.hint
        assert client.status(neighbour.id).state == "running"
        client.wait(client.cancel(neighbour.id))
    until(lambda: not leftovers(cgroups))


def test_job_that_suspends_its_supervisor_is_cancelled_all_the_same(limited_host):
    admin = limited_host.admin
    job = admin.running("--grace", "0s", "--shell", "--", "trap '' TERM; exec sleep 600")
    for each in psutil.Process(job.workers[0].pid).parents()[:2]:
        assert limited_host.can("trainer", "sh", "-c", f"kill -STOP {each.pid}")
    with admin.client() as client:
        assert client.wait(client.cancel(job.id), timeout=60).state == "cancelled"
    assert not alive(job.workers[0].pid)


def test_process_that_hides_from_a_killed_supervisor_is_found_by_its_cgroup(limited_host, cgroups):
    admin = limited_host.admin
    job = admin.running("--shell", "--", "(env -i setsid sh -c 'echo $$ hidden; exec sleep 600' &); exec sleep 600")
    hidden = int(admin.wait_for_output(job.id, "hidden").split()[0])
    supervisors = psutil.Process(job.workers[0].pid).parents()[:2]  # First, since the nursery goes with the agent.
    kill(limited_host.pids["sim-0"])
    for each in supervisors:
        each.suspend()
    kill(*(each.pid for each in supervisors))
    assert alive(hidden)
    limited_host.up("trainer")
    until(lambda: not alive(hidden))
    admin("cancel", "--wait", job.id)
    until(lambda: not leftovers(cgroups))
