"""What Prometheus is told, above all while something is broken."""

import json
import resource
import socket
from contextlib import ExitStack
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nodeagent.home import user_name
from tests.support import packages, seal
from tests.support.shell import kill
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def get(url, **headers):
    with urlopen(Request(url, headers=headers), timeout=5) as response:
        return response.read().decode()


class Daemon:
    def __init__(self, pid, url):
        self.pid, self.url = pid, url

    def samples(self):
        return [sample for family in text_string_to_metric_families(get(self.url)) for sample in family.samples]

    def by(self, label, name, **labels):
        """The values of the series that have these labels, by another label."""
        named = (sample for sample in self.samples() if sample.name == f"nodeagent_{name}")
        return {each.labels.get(label): each.value for each in named if labels.items() <= each.labels.items()}

    def value(self, name, **labels):
        [value] = self.by("uuid", name, **labels).values()
        return value


def up(shell, *arguments):
    found = shell.json("local", "up", *arguments)
    return [Daemon(each["pid"], each["metrics"]) for each in (found["coordinator"], *found["agents"])]


@pytest.fixture(scope="module")
def daemons(shared_fleet):
    return up(shared_fleet)


def uuids(shell):
    with shell.client() as client:
        return [gpu.uuid for gpu in client.gpus()]


def histogram(name, *labels):
    return {f"{name}_bucket": {*labels, "le"}, f"{name}_count": set(labels), f"{name}_sum": set(labels)}


def test_names_and_labels_are_those_that_were_released(fleet, daemons):
    gpu, holder = {"node", "uuid", "gpu"}, {"node", "uuid", "gpu", "job_id", "user"}
    coordinator, agent, _ = daemons
    assert {each.name.removeprefix("nodeagent_"): set(each.labels) for each in coordinator.samples()} == {
        "node_state": {"node", "state"},
        "node_gpus": {"node", "state"},
        "jobs": {"state"},
        "queue_oldest_wait_seconds": set(),
        "coordinator_database_writable": set(),
        "venv_cache_lookups_total": {"node", "result"},
        **histogram("queue_wait_seconds"),
        **histogram("startup_phase_seconds", "phase"),
    }
    everywhere = [each for each in agent.samples() if "infiniband" not in each.name]
    assert {each.name.removeprefix("nodeagent_"): set(each.labels) for each in everywhere} == {
        **histogram("agent_prepare_seconds", "node"),
        "agent_connected": {"node"},
        "agent_disk_low": {"node"},
        "gpu_sample_success": {"node"},
        "gpu_sample_age_seconds": {"node"},
        "gpu_info": gpu | {"model", "pci_bus_id", "driver_version", "simulated"},
        "gpu_quarantined": gpu,
        "gpu_missing": gpu,
        "gpu_foreign": gpu,
        "gpu_allocated": holder,
        "gpu_allocated_idle": holder,
        "gpu_utilization_ratio": holder,
        "gpu_memory_used_bytes": holder,
        "gpu_memory_capacity_bytes": holder,
        "gpu_power_watts": holder,
        "gpu_temperature_celsius": holder,
        "gpu_xids_total": {"node", "uuid", "severity"},
        "gpu_uncorrected_ecc_errors_total": {"node", "uuid"},
    }


def test_queue_and_holders_are_shown_while_they_last_and_secrets_never(fleet, daemons):
    coordinator, agent, _ = daemons
    job = fleet.running("--nodes", 2, "--secret", "KEY", "sleep", "inf", env={"KEY": "canary"})
    assert coordinator.value("queue_oldest_wait_seconds") == 0
    queued = fleet.submit("true")
    assert coordinator.by("state", "jobs") == {"queued": 1, "preparing": 0, "running": 1, "stopping": 0}
    assert 0 < coordinator.value("queue_oldest_wait_seconds") < coordinator.value("queue_oldest_wait_seconds") < 60
    assert coordinator.by("node", "node_gpus", state="allocated") == {"sim-0": 4, "sim-1": 4}
    assert agent.by("gpu", "gpu_power_watts", job_id=job.id, user=user_name()) == dict.fromkeys("0123", 60)
    assert agent.by("job_id", "gpu_allocated_idle") == {job.id: 1}
    assert "canary" not in get(coordinator.url) + get(agent.url)
    with fleet.client() as client:
        client.cancel(job.id)
        client.wait(queued)
    assert agent.by("job_id", "gpu_allocated") == agent.by("job_id", "gpu_allocated_idle") == {"": 0}
    assert set(coordinator.by("state", "jobs").values()) == {0}


def test_first_job_builds_its_venv_and_the_second_finds_it_and_both_starts_are_timed(shell, tmp_path):
    packages.wheel(tmp_path / "links", "dep")
    shell.env["UV_FIND_LINKS"] = str(tmp_path / "links")
    coordinator, agent = up(shell, "--simulate", "1x1")
    shell("run", "true")  # With no project, there is no venv to look for.
    assert coordinator.by("result", "venv_cache_lookups_total", node="sim-0") == {"hit": 0, "miss": 0}
    packages.lock(packages.project(shell.cwd, dependencies=["dep"]), env=shell.env)
    for hits in (0, 1):
        shell("run", "true")
        assert coordinator.by("result", "venv_cache_lookups_total", node="sim-0") == {"hit": hits, "miss": 1}
    assert coordinator.by("phase", "startup_phase_seconds_count") == {"prepare": 3, "ray": 0, "workers": 3}
    assert coordinator.value("queue_wait_seconds_count") == agent.value("agent_prepare_seconds_count") == 3
    assert (
        0 < agent.value("agent_prepare_seconds_sum") < coordinator.value("startup_phase_seconds_sum", phase="prepare")
    )


def test_discovery_lists_every_agent_to_a_caller_with_the_token(fleet, daemons):
    coordinator, *agents = daemons
    url = coordinator.url.replace("/metrics", "/discovery")
    with pytest.raises(HTTPError, match="401"):
        get(url)
    token = (fleet.home / "state/local/coordinator/token").read_text().strip()
    groups = json.loads(get(url, Authorization=f"Bearer {token}"))
    assert {group["labels"]["instance"]: group["targets"] for group in groups} == {
        f"sim-{number}": [urlsplit(agent.url).netloc] for number, agent in enumerate(agents)
    }


def test_silent_scrapers_neither_keep_others_out_nor_pile_up_and_wrong_requests_are_told_so(daemons):
    _, agent, _ = daemons
    address = urlsplit(agent.url).hostname, urlsplit(agent.url).port
    with ExitStack() as stack:
        oldest, *_, newest = [stack.enter_context(socket.create_connection(address, timeout=5)) for _ in range(50)]
        newest.sendall(b"GET /met")
        assert agent.value("agent_connected") == 1
        assert oldest.recv(1) == b""
        newest.sendall(b"rics?slow=1 HTTP/1.1\r\n\r\n")
        assert newest.recv(15) == b"HTTP/1.1 200 OK"
    with pytest.raises(HTTPError, match="404"):
        get(agent.url.removesuffix("metrics"))
    with socket.create_connection(address, timeout=5) as caller:
        caller.sendall(b"hello\r\n\r\n")
        assert caller.recv(12) == b"HTTP/1.1 400"


def test_xids_are_counted_and_a_lost_or_quarantined_gpu_stays_so_across_a_restart(shell):
    coordinator, agent = up(shell, "--simulate", "1x4")
    held, faulty, lost, last = uuids(shell)
    job = shell.running("sleep", "inf")
    assert agent.by("severity", "gpu_xids_total", uuid=faulty) == {"benign": 0, "serious": 0}

    shell("local", "fault", "sim-0:1", "xid=31")
    shell("local", "fault", "sim-0:1", "xid=31")
    until(lambda: agent.by("code", "gpu_xids_by_code_total", uuid=faulty) == {"31": 2})
    assert agent.value("gpu_quarantined", uuid=faulty) == 0
    for gpu, kind in [(1, "xid=79"), (3, "foreign"), (2, "lost")]:
        shell("local", "fault", f"sim-0:{gpu}", kind)
    until(lambda: agent.value("gpu_missing", uuid=lost))
    assert agent.by("severity", "gpu_xids_total", uuid=faulty) == {"benign": 2, "serious": 1}

    kill(agent.pid)
    until(lambda: coordinator.value("node_state", state="unreachable"))
    shell.up()  # On the same port.
    assert agent.by("uuid", "gpu_missing") == {held: 0, faulty: 0, lost: 1, last: 0}
    assert agent.by("uuid", "gpu_quarantined") == {held: 0, faulty: 1, lost: 1, last: 0}
    assert agent.by("uuid", "gpu_foreign") == {held: 0, faulty: 0, lost: 0, last: 1}
    assert agent.by("uuid", "gpu_memory_used_bytes", gpu="2") == {last: 30 << 30}
    until(lambda: agent.by("uuid", "gpu_allocated", job_id=job.id, user=user_name()) == {held: 1})
    states = coordinator.by("state", "node_gpus")
    assert states == {"free": 0, "allocated": 1, "foreign": 1, "quarantined": 1, "missing": 1}
    with shell.client() as client:
        client.resume("sim-0:1")
    until(lambda: agent.value("gpu_quarantined", uuid=faulty) == 0)


def test_hung_driver_leaves_scrapes_answering_with_a_growing_age_and_no_old_readings(shell):
    shell.configure("[agent]\ngpu_timeout = '1s'\n")
    coordinator, agent = up(shell, "--simulate", "1x1")
    until(lambda: agent.value("gpu_sample_success"))
    shell("local", "fault", "sim-0:0", "hang")
    until(lambda: not agent.value("gpu_sample_success"))
    assert 1 <= agent.value("gpu_sample_age_seconds") < (age := agent.value("gpu_sample_age_seconds"))
    assert agent.by("gpu", "gpu_temperature_celsius") == agent.by("gpu", "gpu_missing") == {}
    assert agent.by("gpu", "gpu_info") == {"0": 1}
    until(lambda: coordinator.value("node_state", state="degraded"))

    shell("local", "fault", "sim-0:0", "clear")
    until(lambda: agent.by("gpu", "gpu_temperature_celsius") == {"0": 30})
    assert agent.value("gpu_sample_age_seconds") < age


def test_readings_that_a_card_lacks_and_gpus_that_are_not_the_agents_are_left_out(shell, nvml):
    nvml.set(gpus=2, consumer=True)
    process = shell.start("agent", "--gpus", 1, "--metrics-listen", "127.0.0.9:0", env=nvml.env)
    agent = Daemon(process.pid, next(line for line in process.stderr if "http://127.0.0.9:" in line).split()[-1])
    assert agent.by("uuid", "gpu_temperature_celsius") == {nvml.uuids[1]: 31}
    assert agent.by("uuid", "gpu_power_watts") == agent.by("uuid", "gpu_uncorrected_ecc_errors_total") == {}


def test_held_gpu_is_idle_only_while_it_runs_no_kernel(shell, nvml):
    nvml.set(gpus=3, values={0: {"percent": 90}, 1: {"percent": 0}, 2: {"percent": 0}})
    shell.env |= nvml.env
    _, agent = up(shell)
    shell.running("--gpus", 2, "sleep", "inf")
    assert agent.by("gpu", "gpu_allocated") == {"0": 1, "1": 1, "2": 0}
    assert agent.by("gpu", "gpu_allocated_idle") == {"0": 0, "1": 1, "2": 0}


@pytest.mark.skipif(not seal.is_sealed(), reason="needs a mount namespace")
def test_infiniband_ports_are_shown_by_device_and_number(shell):
    ports = {"mlx5_0/ports/1/state": "4: ACTIVE\n", "mlx5_1/ports/1/state": "2: INIT\n"}
    sysfs = packages.write(shell.cwd / "class/infiniband", ports).parent
    shell.program[:0] = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /sys/class && exec "$@"', sysfs]
    process = shell.start("agent", "--simulate", "1x1")
    agent = Daemon(process.pid, next(line for line in process.stderr if "/metrics" in line).split()[-1])
    assert until(lambda: agent.by("device", "infiniband_port_active", port="1")) == {"mlx5_0": 1, "mlx5_1": 0}


def test_full_disks_and_a_dead_coordinator_show(shell):
    shell.configure("[agent]\nmin_free_disk = '1000000G'\n")
    coordinator, agent = up(shell, "--simulate", "1x1")
    assert agent.value("agent_disk_low") == agent.value("agent_connected") == 1
    assert coordinator.value("coordinator_database_writable") == 1
    psutil.Process(coordinator.pid).rlimit(resource.RLIMIT_FSIZE, (0, 0))
    shell("drain", "sim-0", code=1)
    assert coordinator.value("coordinator_database_writable") == 0
    kill(coordinator.pid)
    until(lambda: agent.value("agent_connected") == 0)


def test_embedded_run_never_imports_the_library(shell):
    shell.write({"broken/prometheus_client.py": "raise ImportError"})
    shell("run", "--simulate", "1x1", "true", env={"PYTHONPATH": str(shell.cwd / "broken")})


def test_agent_refuses_a_metrics_port_that_is_taken(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        refusal = shell("agent", "--simulate", "1x1", "--metrics-listen", address, code=2).stderr
    assert f"cannot listen on {address}" in refusal
