"""What would be sent to Kubernetes, and what is refused before that. No test here has a kubeconfig."""

import base64
import json
import os
import random
import zipfile

import pytest

from nodeagent import KubeRayExecutor, KubeRayWorkerGroup, RayCluster, RayJob, RefusedError
from tests.support import wheels

DATA = {
    "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    "volume_mounts": [{"name": "data", "mountPath": "/data"}],
}


def group(**arguments):
    return {"worker_groups": [{"group_name": "gpus", **arguments}]}


def cluster_spec(**arguments):
    return RayCluster("demo", KubeRayExecutor(**arguments)).start(dryrun=True)[0]["spec"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"namespace": "ml.team"}, "namespace cannot be 'ml.team'"),
        ({"ray_version": "latest"}, "ray_version cannot be 'latest'"),
        ({"image": "ray: 1"}, "image cannot be"),
        ({"head_memory": "4GB"}, "head_memory cannot be '4GB'"),
        ({"head_cpu": 0}, "head_cpu cannot be 0"),
        ({"env_vars": {"SEED": 1}}, "env_vars must be of type"),
        ({"env_vars": {"A B": ""}}, "'A B' cannot name a variable"),
        ({"env_vars": {"RAY_REDIS_ADDRESS": "x"}}, "RAY_REDIS_ADDRESS cannot be set"),
        ({"env_vars": {"RAY_enable_autoscaler_v2": "1"}}, "RAY_enable_autoscaler_v2 cannot be set"),
        ({"ray_head_start_params": {"redis-username": "x"}}, "Ray cannot be given redis-username"),
        ({"ray_worker_start_params": {"labels": "a=b"}}, "Ray cannot be given labels"),
        ({"ray_worker_start_params": {"--num-cpus": 1}}, "'--num-cpus' is no option"),
        ({"labels": {"team": "a b"}}, "the label team cannot be 'a b'"),
        ({"labels": {"nodeagent/run": "x"}}, "that prefix is nodeagent's own"),
        ({"spec_kwargs": {"containers": []}}, "spec_kwargs cannot set containers"),
        ({"spec_kwargs": {"tolerations": {1, 2}}}, "spec_kwargs must be plain data"),
        ({"container_kwargs": {"command": []}}, "container_kwargs cannot set command"),
        ({"volume_mounts": DATA["volume_mounts"]}, "names 'data', which is not in volumes"),
        ({**DATA, "volume_mounts": [{"name": "data", "mountPath": "data"}]}, "needs an absolute mountPath"),
        ({**DATA, "volume_mounts": [{"name": "data", "mountPath": "/nodeagent"}]}, "/nodeagent is nodeagent's own"),
        ({"worker_groups": [KubeRayWorkerGroup("a")] * 2}, "the group_name 'a' is given 2 times"),
        (group(group_name="A100"), "group_name cannot be 'A100'"),
        (group(group_name="headgroup"), "KubeRay's name for the head"),
        (group(replicas=-1), "needs 0 <= min_replicas <= replicas <= max_replicas"),
        (group(min_replicas=3, max_replicas=2), "and has 3, 1 and 2"),
        (group(replicas=True), "replicas must be of type int"),
        (group(gpus_per_worker=0.5), "gpus_per_worker must be of type"),
        (group(cpu_requests=2, cpu_limits="1500m"), "cpu_requests of gpus is above its cpu_limits"),
        (group(gpus=1), "a worker group has no setting 'gpus'"),
    ],
)
def test_what_kubernetes_or_the_operator_would_refuse_later_is_refused_at_once(arguments, message):
    with pytest.raises(RefusedError, match=message):
        KubeRayExecutor(**arguments)


@pytest.mark.parametrize(("make", "arguments", "limit"), [(RayJob, ["true"], 47), (RayCluster, [], 53)])
def test_name_may_be_as_long_as_the_operator_allows(make, arguments, limit):
    [main, *_] = make("a" * limit, KubeRayExecutor()).start(*arguments, dryrun=True)
    assert (main["apiVersion"], main["kind"], main["metadata"]["name"]) == ("ray.io/v1", make.__name__, "a" * limit)
    with pytest.raises(RefusedError, match=f"KubeRay allows a \\w+ {limit} characters"):
        make("a" * (limit + 1), KubeRayExecutor()).start(*arguments)


def test_worker_group_keeps_a_minimum_of_zero_and_its_labels_go_on_its_pods():
    arguments = group(replicas=2, min_replicas=0, gpus_per_worker=8, labels={"a": "b"}, annotations={"c": "d e"})
    [workers] = cluster_spec(**arguments, spec_kwargs={"schedulerName": "runai"})["workerGroupSpecs"]
    assert [workers[key] for key in ("minReplicas", "replicas", "maxReplicas")] == [0, 2, 2]
    metadata, spec = workers["template"]["metadata"], workers["template"]["spec"]
    assert (metadata["labels"]["a"], metadata["annotations"], spec["schedulerName"]) == ("b", {"c": "d e"}, "runai")
    assert spec["containers"][0]["resources"] == {each: {"nvidia.com/gpu": "8"} for each in ("requests", "limits")}


@pytest.mark.parametrize(("reuse", "paths"), [(True, ["/data", "/own"]), (False, ["/own"])])
def test_workers_get_the_shared_volumes_beside_their_own_unless_told_not_to(reuse, paths):
    own = group(volumes=[{"name": "own", "emptyDir": {}}], volume_mounts=[{"name": "own", "mountPath": "/own"}])
    [workers] = cluster_spec(**DATA, **own, reuse_volumes_in_worker_groups=reuse)["workerGroupSpecs"]
    mounts = workers["template"]["spec"]["containers"][0]["volumeMounts"]
    assert [each["mountPath"] for each in mounts if not each["name"].startswith("nodeagent")] == paths


def test_probes_ask_only_what_a_venvs_older_ray_answers_too():
    [head] = cluster_spec()["headGroupSpec"]["template"]["spec"]["containers"]
    [path] = {head[probe]["httpGet"]["path"] for probe in ("readinessProbe", "livenessProbe")}
    with zipfile.ZipFile(next(wheels.WHEELS.glob(f"ray-{wheels.OLDER_RAY}-*.whl"))) as older:
        assert f'routes.get("{path}")' in older.read("ray/dashboard/modules/reporter/healthz_agent.py").decode()


def test_executor_does_not_show_its_variables():
    assert "hunter2" not in repr(KubeRayExecutor(env_vars={"HF_TOKEN": "hunter2"}))


def test_token_is_asked_only_of_a_ray_that_has_tokens():
    assert cluster_spec(ray_version="2.52.0")["authOptions"]["mode"] == "token"
    assert "authOptions" not in cluster_spec(ray_version="2.43.0")


def test_code_is_split_to_fit_config_maps_and_refused_past_the_limit(tmp_path):
    job = RayJob("demo", KubeRayExecutor())
    (tmp_path / "weights").write_bytes(random.Random(0).randbytes(2 << 20))
    parts = [part for each in job.start("true", tmp_path, dryrun=True) for part in each.get("binaryData", {}).values()]
    assert [len(base64.b64decode(part)) < 1 << 20 for part in parts] == [True] * 3
    (tmp_path / "more").write_bytes(random.Random(1).randbytes(31 << 20))
    with pytest.raises(RefusedError, match=r"the code packs to 33\.0 MiB, and KubeRay takes at most 32 MiB"):
        job.start("true", tmp_path)


def test_user_whose_uid_has_no_name_goes_by_the_number(monkeypatch):
    for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 1000680000)
    assert '"1000680000"' in json.dumps(RayCluster("demo", KubeRayExecutor()).start(dryrun=True))


@pytest.mark.parametrize(("text", "message"), [(None, "there is no kubeconfig at"), ("token: [hunter2", "malformed")])
def test_kubeconfig_that_is_missing_or_malformed_is_named_and_not_quoted(tmp_path, text, message):
    if text:
        (tmp_path / "config").write_text(text)
    with pytest.raises(RefusedError, match=message) as refusal:
        RayJob("demo", KubeRayExecutor(kubeconfig=tmp_path / "config")).status()
    assert str(tmp_path / "config") in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
