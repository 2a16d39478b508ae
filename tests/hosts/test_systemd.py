"""A fleet of two hosts with real systemd, set up as docs/install.md says. The tests share it, and run in order."""

import json
import os
import re
import shlex
import signal
from dataclasses import dataclass

import pytest

from tests.hosts.machines import Machine
from tests.support import prometheus
from tests.support.shell import finish
from tests.support.waiting import until

pytestmark = pytest.mark.slow

# Holds an actor on each node until it is told to go on, and then asks them again who they are.
RAY_JOB = """
import json, os, pwd, time, ray
ray.init()

@ray.remote(num_gpus=2, num_cpus=0)
class Actor:
    def facts(self):
        return [os.environ["NODEAGENT_NODE"], pwd.getpwuid(os.getuid()).pw_name, os.getpid()]

def report(word):
    print(word, json.dumps([os.getpid(), sorted(ray.get([actor.facts.remote() for actor in actors]))]), flush=True)

actors = [Actor.remote(), Actor.remote()]
report("before")
while not os.path.exists("/tmp/go-on"):
    time.sleep(0.05)
report("after")
"""

SURROUNDINGS = """
import json, os, resource
for device in "/dev/nvidia0", "/dev/nvidiactl", "/dev/infiniband/uverbs0":
    open(device, "r+b", buffering=0).close()
open("/home/alice/written-by-a-job", "w").close()
print(json.dumps({
    "mounts": os.readlink("/proc/self/ns/mnt"),
    "status": dict(line.split(":", 1) for line in open("/proc/self/status").read().replace("\\t", "").splitlines()),
    "files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
    "env": dict(os.environ),
}))
"""


@dataclass
class Fleet:
    head: Machine
    other: Machine
    join_line: str
    joined: str  # What `join` said on the other host.

    def alice(self, *arguments):
        """She works on the host that is not the coordinator's."""
        return self.other(shlex.join(["nodeagent", *arguments]), "alice").stdout

    def json(self, *arguments):
        return json.loads(self.alice(*arguments, "--json"))

    def node_states(self):
        return {node["name"]: node["state"] for node in self.json("nodes")}

    def on_both(self, script, user="root"):
        return [finish(process).stdout for process in [each.start(script, user) for each in (self.head, self.other)]]


def show(machine, role, name):
    return machine(f"systemctl show --value --property={name} nodeagent-{role}").stdout.strip()


@pytest.fixture(scope="module")
def fleet(machines):
    head, other = machines
    everything = "find /etc /var/lib /var/cache -newer /etc/sudoers.d/alice -not -path '/var/lib/sudo*'"
    assert "would write /etc/nodeagent/coordinator.toml" in head("sudo nodeagent init --dry-run", "alice").stdout
    assert head(everything).stdout == ""

    join, login = head("sudo nodeagent init", "alice").stdout.splitlines()
    joining = [
        machine.start(f"{join} --simulate 1x2 --env NCCL_IB_HCA={machine.name}", "alice") for machine in machines
    ]
    other(login, "alice")
    *_, joined = [finish(process).stdout for process in joining]
    return Fleet(head, other, join, joined)


@pytest.fixture(scope="module")
def ray_job(fleet):
    """Its id, once it has an actor on each node."""
    flags = ["--ray", "--nodes", "2", "--interpreter", "/opt/ray/bin/python"]
    fleet.other("mkdir -p project; touch project/README", "alice")
    submit = shlex.join(["nodeagent", "submit", *flags, "--", "python", "-c", RAY_JOB])
    job = fleet.other(f"cd project; {submit}", "alice").stdout.strip()
    follower = fleet.other.start(f"exec nodeagent logs --follow {job}", "alice")
    assert any("before [" in line for line in follower.stdout), fleet.alice("status", job) + fleet.alice("logs", job)
    os.killpg(follower.pid, signal.SIGKILL)
    follower.communicate()
    return job


def test_join_finds_its_address_and_says_what_the_node_has(fleet):
    assert fleet.joined.startswith("other has joined from 10.77.0.2, with 2 simulated GPUs (NVIDIA H100")
    assert fleet.node_states() == {"head": "ready", "other": "ready"}


def test_units_are_valid_enabled_and_watched_and_the_coordinator_is_confined(fleet):
    units = "nodeagent-coordinator.service nodeagent-agent.service"
    assert fleet.head(f"systemd-analyze verify {units}").stderr == ""
    assert fleet.head(f"systemctl is-enabled {units}").stdout.split() == ["enabled", "enabled"]
    fleet.head("systemd-analyze security --threshold=20 nodeagent-coordinator.service")
    assert fleet.head(f"stat -c %U /proc/{show(fleet.head, 'coordinator', 'MainPID')}").stdout == "nodeagent\n"
    fleet.head("cat /etc/nodeagent/agent.toml", "alice", code=1)

    journal = fleet.head("journalctl --identifier=nodeagent-agent --output=json").stdout
    entries = {entry["MESSAGE"]: entry["PRIORITY"] for entry in map(json.loads, journal.splitlines())}
    assert entries["connected: to the coordinator"] == "6"


def test_agents_unit_hides_no_device_or_file_from_jobs(fleet):
    run = shlex.join(["nodeagent", "run", "--interpreter", "/usr/bin/python3", "--", "python3", "-c", SURROUNDINGS])
    seen = json.loads(fleet.other(f"mkdir small; cd small; touch README; {run}", "alice").stdout)
    machine = {"head": fleet.head, "other": fleet.other}[seen["env"]["NODEAGENT_NODE"]]

    assert seen["mounts"] == machine("readlink /proc/1/ns/mnt").stdout.strip()
    assert machine("stat -c %U /home/alice/written-by-a-job").stdout == "alice\n"
    assert (show(machine, "agent", "DevicePolicy"), show(machine, "agent", "DeviceAllow")) == ("auto", "")
    assert seen["status"]["NoNewPrivs"] == "0"
    assert (seen["env"]["NCCL_IB_HCA"], seen["env"]["NCCL_SOCKET_IFNAME"]) == (machine.name, "eth0")
    assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC"} & seen["env"].keys()

    assert show(machine, "agent", "LimitMEMLOCK") == "infinity"
    # A container cannot always be given all that the unit asks for, so this is what any service could have here.
    most = "systemd-run --quiet --pipe -p LimitMEMLOCK=infinity -p LimitNOFILE=131072 bash -c 'ulimit -n; ulimit -l'"
    files, memlock_kib = machine(most).stdout.split()
    assert seen["files"] >= int(files)
    assert seen["memlock"] == (-1 if memlock_kib == "unlimited" else int(memlock_kib) * 1024)


def test_prometheus_discovers_and_scrapes_the_fleet(fleet, ray_job, tmp_path):
    token, ca = fleet.alice("token", "create", "--monitor").strip(), fleet.alice("token", "ca")
    prometheus.check_fleet("https://10.77.0.1:7702", token, ca, tmp_path, prefix=fleet.other.network)


def test_ray_job_keeps_its_pids_through_restarts_an_upgrade_and_a_cut_link(fleet, ray_job):
    head, other = fleet.head, fleet.other
    before = fleet.json("status", ray_job)

    head("echo 'node_timeout = \"1s\"' >> /etc/nodeagent/coordinator.toml")
    fleet.on_both("systemctl restart 'nodeagent-*.service'")

    fleet.on_both("ln -sf /opt/nodeagent/new/bin/nodeagent /usr/local/bin/nodeagent")
    head("sudo nodeagent init", "alice")
    fleet.on_both("sudo nodeagent join", "alice")
    for machine, role in ((head, "coordinator"), (head, "agent"), (other, "agent")):
        assert (
            machine.path(f"/proc/{show(machine, role, 'MainPID')}/cmdline")
            .read_text()
            .startswith("/opt/nodeagent/new/")
        )

    with head.dropping(7701):
        # The coordinator would take 30 s to notice by itself. The agent must start though it cannot connect.
        head("systemctl restart nodeagent-coordinator; systemctl restart nodeagent-agent")
        assert set(fleet.node_states().values()) == {"unreachable"}
        assert fleet.json("status", ray_job)["state"] == "running"
    until(lambda: set(fleet.node_states().values()) == {"ready"})

    fleet.on_both("touch /tmp/go-on")
    fleet.alice("wait", ray_job)
    after = fleet.json("status", ray_job)
    assert (after["state"], after["attempt"]) == ("succeeded", 1)
    assert [worker["pid"] for worker in after["workers"]] == [worker["pid"] for worker in before["workers"]]
    lines = fleet.alice("logs", ray_job, "--rank", "0").splitlines()
    first, second = (json.loads(line.split(" ", 1)[1]) for line in lines if line.startswith(("before ", "after ")))
    assert first == second
    assert [actor[:2] for actor in first[1]] == [["head", "alice"], ["other", "alice"]]


def test_agent_that_hangs_is_restarted_and_one_that_does_not_is_left_alone(fleet):
    other, drop_in = fleet.other, "/etc/systemd/system/nodeagent-agent.service.d"
    other(
        f"mkdir {drop_in}; printf '[Service]\\nWatchdogSec=4\\nRestartSec=0\\nWatchdogSignal=KILL' > {drop_in}/a.conf"
    )
    other("sudo nodeagent join", "alice")
    pid, fed = show(other, "agent", "MainPID"), show(other, "agent", "WatchdogTimestampMonotonic")
    until(lambda: int(show(other, "agent", "WatchdogTimestampMonotonic")) > int(fed) + 1_000_000)
    assert show(other, "agent", "MainPID") == pid

    other(f"kill -STOP {pid}")
    until(lambda: show(other, "agent", "MainPID") not in (pid, "0"))
    other(f"rm -r {drop_in}")


def test_join_says_why_the_agent_did_not_start(fleet):
    fleet.other("sed -i 's/10.77.0.2:7704/10.77.0.9:7704/' /etc/nodeagent/agent.toml")
    complaint = fleet.other("sudo nodeagent join", "alice", code=1).stderr
    assert re.search(r"nodeagent-agent.service did not start.*10.77.0.9:7704", complaint)
    fleet.other("sed -i 's/10.77.0.9/10.77.0.2/' /etc/nodeagent/agent.toml; nodeagent join")


def test_installation_that_a_user_can_change_is_refused(fleet):
    pid = show(fleet.other, "agent", "MainPID")
    fleet.other("chown alice /opt/nodeagent/old/bin")
    refusal = fleet.other("/opt/nodeagent/old/bin/nodeagent join", code=2).stderr
    assert "others can change /opt/nodeagent/old/bin" in refusal
    assert show(fleet.other, "agent", "MainPID") == pid


def test_root_without_systemd_runs_both_daemons_in_the_background(fleet):
    fleet.head("systemctl disable --now nodeagent-agent nodeagent-coordinator")
    script = "mount -t tmpfs tmpfs /run/systemd; nodeagent init; nodeagent join"
    said = fleet.head(f"unshare --mount sh -ec {shlex.quote(script)}").stderr
    assert "without systemd, nothing starts the coordinator" in said
    assert fleet.head("stat -c %U /var/lib/nodeagent/coordinator/endpoints.json").stdout == "nodeagent\n"
    assert fleet.node_states()["head"] == "ready"
