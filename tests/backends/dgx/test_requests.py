"""The executor's arguments, and the requests that they lead to, held to the models of Run:ai's own client."""

import json

import pytest

from nodeagent import DGXCloudExecutor, RayCluster, RayJob, RefusedError
from nodeagent.backends.work import Kind, Work
from tests.backends.dgx.tenant import Refusal, check

PVC = {"claimName": "shared", "path": "/shared"}
LEAST = {"base_url": "https://127.0.0.1:1/api/v1", "client_id": "me", "client_secret": "hunter1"}
LEAST |= {"project_name": "research", "container_image": "ray:1", "pvcs": [PVC]}
MOST = {"nodes": 4, "gpus_per_node": 8, "cpus_per_node": 0.5, "env_vars": {"SEED": 1}, "mover_image": "busybox"}
MOST |= {"pvcs": [PVC, {"claimName": "data", "path": "/data", "readOnly": True}], "pvc_dir": "/shared/me"}
MOST |= {"custom_spec": {"nodePools": ["h100"], "security": {"runAsUid": 7}, "compute": {"cpuMemoryRequest": "64G"}}}
MOST["custom_spec"]["environmentVariables"] = [{"name": "KEY", "secret": {"name": "mine", "key": "key"}}]


def executor(**arguments):
    return DGXCloudExecutor(**LEAST | arguments)


def checked(plan):
    for request in plan:
        check(request["path"].removeprefix("/api/v1/workloads/"), request["body"])
    return [request["body"] for request in plan]


@pytest.mark.parametrize("arguments", [{}, MOST, MOST | {"master_pod": False}])
def test_jobs_and_clusters_fit_the_official_models_and_run_once_with_large_shared_memory(arguments):
    made = executor(**arguments)
    for plan in (RayJob("j" * 44, made).start("true", dryrun=True), RayCluster("c", made).start(dryrun=True)):
        body = checked(plan)[-1]
        spec = body["spec"]
        assert spec["numWorkers"] + body.get("masterSpecSameAsWorker", 0) == made.nodes
        assert (spec["compute"]["largeShmRequest"], spec["compute"]["gpuDevicesRequest"]) == (True, made.gpus_per_node)
        assert (spec["backoffLimit"], spec["restartPolicy"]) == (0, "Never")
        assert all(pvc["existingPvc"] for pvc in spec["storage"]["pvc"])


@pytest.mark.parametrize("custom_spec", [{"compute": {"largeShm": True}}, {"nodePools": "a"}, {"restartPolicy": "No"}])
def test_official_models_do_catch_a_wrong_body(custom_spec):
    with pytest.raises(Refusal):
        checked(RayJob("j", executor(custom_spec=custom_spec)).start("true", dryrun=True))


def test_custom_spec_is_merged_in_depth_and_movers_get_only_its_place_and_user():
    *movers, job = (body["spec"] for body in checked(RayJob("j", executor(**MOST)).start("true", dryrun=True)))
    assert job["compute"].keys() == {"gpuDevicesRequest", "largeShmRequest", "cpuCoreRequest", "cpuMemoryRequest"}
    assert {"SEED", "KEY"} <= {variable["name"] for variable in job["environmentVariables"]}
    assert movers
    for mover in movers:
        assert (mover["image"], mover["nodePools"], mover["security"]) == ("busybox", ["h100"], {"runAsUid": 7})
        assert "compute" not in mover


def test_dry_run_masks_secrets():
    text = json.dumps(executor().plan(Work(Kind.JOB, "j", "true", secrets={"KEY": "hunter2"})))
    assert ("hunter" in text, '{"name": "KEY", "value": "***"}' in text) == (False, True)


def test_job_on_an_existing_cluster_gets_the_executors_variables():
    job = RayJob("j", executor(env_vars={"A": "1", "B": "1"}), cluster_name="c")
    [request] = job.start("true", runtime_env_yaml="env_vars: {B: '2'}", dryrun=True)
    assert request["body"]["runtime_env"]["env_vars"] == {"A": "1", "B": "2"}


def test_name_too_long_for_a_pods_hostname_is_refused():
    with pytest.raises(RefusedError, match="45 characters, and DGX Cloud allows 44"):
        RayJob("j" * 45, executor()).start("true", dryrun=True)


@pytest.mark.parametrize("url", ["https://a.example", " https://a.example/ ", "https://a.example/api/v1/"])
def test_base_url_may_have_the_apis_path(url):
    assert executor(base_url=url).base_url == "https://a.example"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"base_url": "http://a.example"}, "base_url must be an https URL"),
        ({"base_url": "https://me:hunter1@a.example"}, "base_url must be an https URL with no user"),
        ({"client_secret": "hunter 1"}, "client_secret must be text with no spaces"),
        ({"nodes": 0}, "nodes must be a whole number from 1"),
        ({"gpus_per_node": 0.5}, "gpus_per_node must be a whole number"),
        ({"retry_time": float("nan")}, "retry_time must be a number of seconds"),
        ({"env_vars": {"A B": "hunter1"}}, "env_vars must be a table of variables"),
        ({"custom_spec": {"nodePools": {"hunter1"}}}, "custom_spec must be a table of text, numbers"),
        ({"custom_spec": {"numWorkers": 2}}, "custom_spec cannot set numWorkers"),
        ({"custom_spec": {"compute": "large"}}, "compute in custom_spec must be a table"),
        ({"custom_spec": {"storage": {"pvc": PVC}}}, "storage.pvc in custom_spec must be a list"),
        ({"custom_spec": {"environmentVariables": {"A": "hunter1"}}}, "environmentVariables in custom_spec must be"),
        ({"custom_spec": {"environmentVariables": [{"name": "A", "value": 1}]}}, "environmentVariables in custom_spec"),
        ({"pvcs": []}, "pvcs must be a list of at least one"),
        ({"pvcs": [{"claimname": "a", "path": "/a"}]}, "(?s)'claimname' is not a setting of a PVC.*claimName"),
        ({"pvcs": [PVC | {"path": "a"}]}, "an absolute path"),
        ({"pvcs": [PVC | {"readOnly": True}]}, "not on a writable, lasting PVC"),
        ({"pvc_dir": "/shared-not"}, "not on a writable, lasting PVC"),
    ],
)
def test_bad_argument_is_refused_by_name_and_no_secret_is_shown(arguments, said):
    with pytest.raises(RefusedError, match=said) as caught:
        executor(**arguments)
    assert "hunter" not in str(caught.value)
