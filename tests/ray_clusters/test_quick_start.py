"""A job's cluster is started through Ray's internals. Nothing that `ray start` would have given it may be missing."""

import urllib.error
import urllib.request

import pytest

from tests.support import wheels
from tests.support.shell import _python_with, wait_for
from tests.support.waiting import until

DRIVER = """
import os, ray, psutil
from ray.util import metrics, state
context = ray.init()
print("dashboard", context.dashboard_url)
print("held back:", any("late_dashboard.py" in str(each.info) for each in psutil.process_iter(["cmdline"])))

@ray.remote(num_gpus=1, runtime_env={"env_vars": {"GREETING": "hello"}})
class Actor:
    def greet(self):
        self.counter = metrics.Counter("greetings")
        self.counter.inc()
        print(os.environ["GREETING"], "from", os.environ["NODEAGENT_NODE"].replace("sim-0", "the head"))

actors = [Actor.remote() for _ in range(2)]
ray.get([actor.greet.remote() for actor in actors])
print("alive:", [each.state for each in state.list_actors(timeout=180)])
for node in ray.nodes():
    print("node", node["NodeID"], f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics")
print("all asked")
"""


def page(url, token="none"):
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as reply:
        return reply.read().decode()


@pytest.mark.slow
@pytest.mark.parametrize("version", [wheels.OLDER_RAY, wheels.MIDDLE_RAY, wheels.RAY])
@pytest.mark.long
def test_cluster_has_its_dashboard_state_api_logs_metrics_and_runtime_envs(fleet, tmp_path, version):
    python = _python_with(tmp_path / "venv", f"ray[default]=={version}")
    flags = ["--ray", "--nodes", 2, "--gpus-per-node", 1, "--env", "RAY_metrics_report_interval_ms=1000"]
    job = fleet.submit(*flags, "--interpreter", python, "python", "-c", DRIVER + wait_for(tmp_path / "go"))
    output = fleet.wait_for_output(job, "all asked\n")
    assert "held back: True" in output
    assert "alive: ['ALIVE', 'ALIVE']" in output
    for node in ("the head", "sim-1"):
        fleet.wait_for_output(job, f"hello from {node}")
    nodes = dict(line.split()[1:] for line in output.splitlines() if line.startswith("node "))
    assert len(nodes) == 2

    variables = fleet.json("ray", "env", job)
    url, token = variables["RAY_API_SERVER_ADDRESS"], variables["RAY_AUTH_TOKEN"]
    for node, exporter in nodes.items():
        # However Ray 2.52 is started, its workers send their metrics without the token, and are refused.
        metric = "ray_node_cpu_count" if version == wheels.OLDER_RAY else "ray_greetings"
        until(lambda exporter=exporter, metric=metric: metric in page(exporter, token))
        assert "raylet.out" in page(f"{url}/api/v0/logs?node_id={node}", token)
    assert f"dashboard {url.removeprefix('http://')}" in output
    assert "Ray Dashboard" in page(url)
    with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
        page(f"{url}/api/jobs/")
    (tmp_path / "go").touch()
    assert fleet("logs", "-f", job).stdout.count("hello from") == 2
    fleet("wait", job)
