"""Getting inside a job that a root agent runs under another account."""

import urllib.request

from tests.accounts.host import UIDS


def test_visits_have_the_jobs_account_and_cgroup(limited_host):
    admin = limited_host.admin
    job = admin.running("--", "python", "-m", "http.server", "--bind", "127.0.0.1", 0)
    port = int(admin.wait_for_output(job.id, "...").split()[5])
    with admin.client() as client, open(f"/proc/{job.workers[0].pid}/cgroup", "rb") as cgroups:
        assert client.exec(job, ["cat", "/proc/self/cgroup"]).stdout == cgroups.read()
        seen = client.exec(job, ["sh", "-c", "id -u; ls /proc/self/fd"]).stdout.decode().split()
        assert seen == [str(UIDS["trainer"]), "0", "1", "2", "3"]
        [group] = client.stacks(job)
        assert "serve_forever" in [frame.function for frame in group.threads[0].frames]
        with client.forward(job, port) as forward:
            assert urllib.request.urlopen(forward.url).status == 200
    assert admin("exec", job.id, "--tty", "--", "sh", "-c", "stat -c %u $(tty)").stdout.split() == seen[:1]
    admin("cancel", "--wait", job.id)
