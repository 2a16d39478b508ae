"""`ray start`, `ray env` and `ray stop`."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

from tests.support import wheels
from tests.support.ray_cluster import RayNode, ray_cluster
from tests.support.shell import SCRIPTS

NODES = "import json, ray; ray.init(); print(json.dumps({n['NodeName']: n['Alive'] for n in ray.nodes()}))"


def nodes_of(cluster):
    done = subprocess.run([sys.executable, "-c", NODES], env=os.environ | cluster.env, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.long
def test_stock_ray_job_submit_and_the_dashboard_work_against_a_lasting_cluster(fleet):
    job = fleet("ray", "start", "dev", "--nodes", 2, "--gpus-per-node", 1).stdout.strip()
    assert "the cluster dev is already up" in fleet("ray", "start", "dev", code=2).stderr
    fleet.write({"count.py": "import ray; ray.init(); print('GPUs:', ray.cluster_resources()['GPU'])"})
    script = 'eval "$(nodeagent ray env dev)" && ray job submit --working-dir . -- python count.py'
    env = fleet.env | {"PATH": f"{SCRIPTS}:{fleet.env['PATH']}"}
    assert "GPUs: 2.0" in subprocess.check_output(["bash", "-c", script], env=env, cwd=fleet.cwd, text=True)

    variables = fleet.json("ray", "env", "dev")
    url, token = variables["RAY_API_SERVER_ADDRESS"], variables["RAY_AUTH_TOKEN"]
    assert b"Ray Dashboard" in urllib.request.urlopen(url).read()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{url}/api/jobs/")
    assert token not in fleet("status", job, "--json").stdout

    assert fleet.json("status", job)["state"] == "running"
    fleet("ray", "stop", "dev")
    assert {gpu["state"] for gpu in fleet.json("gpus")} == {"free"}
    assert "the cluster dev is cancelled" in fleet("ray", "env", "dev", code=2).stderr


def test_ray_stop_leaves_an_ordinary_job_alone(fleet):
    job = fleet.running("--name", "ordinary", "sleep", "inf")
    assert "is not a lasting cluster" in fleet("ray", "stop", "ordinary", code=2).stderr
    assert "is not a Ray job" in fleet("ray", "env", "ordinary", code=2).stderr
    assert fleet.json("status", job.id)["state"] == "running"


def test_fleets_own_token_is_not_sent_to_an_outside_head(fleet):
    stderr = fleet("ray", "start", "extra", "--address", "127.0.0.9:1", env=fleet.json("ray", "env"), code=2).stderr
    assert "RAY_AUTH_TOKEN is the fleet's own token" in stderr


def test_lasting_cluster_without_a_dashboard_is_refused(fleet, minimal_ray):
    assert "ray[default]" in fleet("ray", "start", "bare", "--interpreter", minimal_ray, code=2).stderr


@pytest.fixture(scope="module")
def outside_head(closed_world):
    with ray_cluster(RayNode("")) as cluster:
        yield cluster


def join(fleet, head, python, *, token=None, code=0):
    flags = ["--address", head.env["RAY_ADDRESS"], "--nodes", 2, "--gpus-per-node", 1, "--interpreter", python]
    return fleet(
        "ray", "start", "extra", *flags, env={"RAY_AUTH_TOKEN": token or head.env["RAY_AUTH_TOKEN"]}, code=code
    )


@pytest.mark.slow
@pytest.mark.long
def test_bundles_join_an_outside_head_and_stopping_takes_only_them_away(fleet, outside_head, minimal_ray):
    before = nodes_of(outside_head)
    join(fleet, outside_head, minimal_ray)
    assert nodes_of(outside_head) == before | {"sim-0": True, "sim-1": True}
    fleet("ray", "stop", "extra")
    assert nodes_of(outside_head) == before | {"sim-0": False, "sim-1": False}


@pytest.mark.slow
def test_wrong_token_for_an_outside_head_is_explained(fleet, outside_head, minimal_ray):
    assert "did not accept the token" in join(fleet, outside_head, minimal_ray, token="wrong" * 8, code=1).stderr


@pytest.mark.slow
def test_other_ray_version_than_an_outside_heads_is_explained(fleet, outside_head, older_minimal_ray):
    stderr = join(fleet, outside_head, older_minimal_ray, code=1).stderr
    assert f"runs Ray {wheels.RAY} on Python" in stderr
    assert f"the job's venv has Ray {wheels.OLDER_RAY}" in stderr
