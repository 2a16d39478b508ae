"""What KubeRay adds to the contract, on a real control plane. Most pods here never get as far as starting Ray."""

import json
import random
import signal
import sys
import threading
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from nodeagent import JobState, NodeagentError, NotFoundError, RayCluster, RayJob, RefusedError
from nodeagent.errors import DeniedError, UnknownCallerError
from tests.backends import kuberay_world
from tests.backends.kuberay.control_plane import free_port
from tests.backends.kuberay.pods import MISSING_IMAGE
from tests.support import packages
from tests.support.proxy import Proxy
from tests.support.shell import finish
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

STALL = ["sleep inf"]


@pytest.fixture(scope="module")
def kubernetes(closed_world, tmp_path_factory):
    with kuberay_world.world(tmp_path_factory.mktemp("world"), Path(sys.executable)) as world:
        yield world


@pytest.fixture
def world(kubernetes):
    """Afterwards, deleting the jobs and the clusters must take away all else that was made."""
    yield kubernetes
    for plural in ("rayjobs", "rayclusters"):
        kubernetes.api("DELETE", plural)
    until(lambda: not any(map(kubernetes.api.items, ("rayjobs", "rayclusters", "pods", "secrets", "configmaps"))))


@pytest.fixture
def network(world):
    """A way to the API server that can be cut."""
    with closing(Proxy(f"127.0.0.1:{world.api.port}")) as proxy:
        proxy.kubeconfig = world.api.kubeconfig("user", proxy.address.rpartition(":")[2])
        yield proxy


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


@contextmanager
def gateway(world, answer):
    """The kubeconfig of a server whose status and body for each request are `answer(method, path, body)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            status, data = answer(self.command, self.path.partition("?")[0], body)
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_DELETE = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield world.api.kubeconfig("user", server.server_port, scheme="http")
        finally:
            server.shutdown()


def status_saying(text, run):
    return until(lambda: text in (status := run.status()).reason and status, timeout=200)


def ray_pods(world):
    return [pod["metadata"]["name"] for pod in world.api.items("pods") if "ray.io/group" in pod["metadata"]["labels"]]


def volume(folder):
    folder.mkdir()
    mounts = [{"name": "data", "mountPath": "/data"}]
    return {"volumes": [{"name": "data", "hostPath": {"path": str(folder)}}], "volume_mounts": mounts}


def test_plan_with_every_argument_passes_strict_validation_and_so_do_its_pods(world, tmp_path):
    group = {"group_name": "gpus", "replicas": 2, "min_replicas": 0, "max_replicas": 4, "gpus_per_worker": 8}
    group |= {"cpu_requests": 0.5, "cpu_limits": 4, "memory_requests": "1G", "memory_limits": 1 << 31}
    group |= {"labels": {"pool": "a100"}, "annotations": {"example.com/note": "any text"}}
    shared = volume(tmp_path / "data")
    chown = {"name": "chown", "image": "busybox", "volumeMounts": shared["volume_mounts"]}
    executor = world.executor(
        **shared,
        worker_groups=[group, {"group_name": "cpus"}],
        env_vars={"A": "$(B)"},
        labels={"kueue.x-k8s.io/queue-name": "team"},
        ray_head_start_params={"num-cpus": 0, "include-dashboard": True},
        spec_kwargs={"schedulerName": "runai", "tolerations": [{"operator": "Exists"}], "initContainers": [chown]},
        container_kwargs={"securityContext": {"runAsUser": 1000}},
    )
    code = packages.write(tmp_path / "code", {"train.py": ""})
    resources = [
        *RayJob("j" * 47, executor).start("python train.py", code, "pip: [tiny]", STALL, dryrun=True),
        *RayJob("guest", executor, "host").start("python train.py", code, dryrun=True),
        *RayCluster("c" * 53, executor).start(workdir=code, dryrun=True),
    ]
    templates = []

    def collect(part):
        templates.extend(part[key] for key in ("template", "submitterPodTemplate") if key in part)
        return part

    json.loads(json.dumps(resources), object_hook=collect)
    assert len(templates) == 8
    pods = [{**each, "kind": "Pod", "metadata": {**each["metadata"], "name": "pod"}} for each in templates]
    for resource in (*resources, *pods):
        reply = world.api.open("POST", f"{resource['kind'].lower()}s", resource, dryRun="All")
        assert (reply.status, reply.headers.get("Warning")) == (201, None), reply.data


def test_field_that_the_crd_lacks_is_refused_by_name_and_not_dropped(world):
    job = RayJob("typo", world.executor(spec_kwargs={"schedulername": "runai"}))
    with pytest.raises(RefusedError, match=r'unknown field "spec\..*\.schedulername"'):
        job.start("true")
    with pytest.raises(NotFoundError):
        job.status()


@pytest.mark.parametrize(
    ("arguments", "state", "reason"),
    [
        ({"gpus_per_node": 9}, JobState.QUEUED, "4 Insufficient nvidia.com/gpu"),
        ({"spec_kwargs": {"priorityClassName": "urgent"}}, JobState.QUEUED, "no PriorityClass with name urgent"),
        ({"image": MISSING_IMAGE}, JobState.PREPARING, f"cannot pull the image {MISSING_IMAGE}: ImagePullBackOff"),
    ],
)
def test_pod_that_cannot_start_is_reported_with_the_reason_and_can_be_stopped(world, arguments, state, reason):
    executor = world.executor(nodes=1, **arguments)
    job, cluster = RayJob("stuck", executor), RayCluster("stuck", executor)
    job.start("true", pre_ray_start_commands=STALL)
    with pytest.raises(TimeoutError, match="the cluster stuck is still"):
        cluster.start(timeout=0.1, pre_ray_start_commands=STALL)
    assert [status_saying(reason, each).state for each in (job, cluster)] == [state] * 2
    assert [each.name for each in executor.list_all()] == ["stuck"] * 2  # Without the job's own cluster.
    with pytest.raises(RefusedError, match=f"the cluster stuck is {state}: .*{reason}"):
        RayJob("guest", executor, "stuck").start("true")
    job.stop()
    cluster.stop()
    assert (job.status().state, job.logs(follow=True), ray_pods(world)) == (JobState.CANCELLED, "", [])


@pytest.mark.long
def test_job_whose_submitter_is_over_a_quota_says_so_and_runs_once_there_is_room(world):
    hard = {"pods": "1"}  # For the head.
    world.api("POST", "resourcequotas", {"metadata": {"name": "tight"}, "spec": {"hard": hard}})
    try:
        world.api("PATCH", "resourcequotas/tight/status", {"status": {"hard": hard, "used": {"pods": "0"}}})
        job = RayJob("tight", world.executor(nodes=0))
        job.start("true")
        assert status_saying("kubectl describe job tight", job).state is JobState.PREPARING
        until(lambda: any("exceeded quota" in event["message"] for event in world.api.items("events")))
    finally:
        world.api("DELETE", "resourcequotas/tight")
    assert job.wait(timeout=200).state is JobState.SUCCEEDED


def test_wait_watches_through_a_broken_connection_and_ends_when_the_job_is_deleted(world, network, background):
    job = RayJob("stuck", world.executor(nodes=0, image=MISSING_IMAGE, kubeconfig=network.kubeconfig))
    job.start("true")
    status_saying("cannot pull", job)
    earlier = len(world.api.requests())

    def verbs():
        return [verb for verb, _ in world.api.requests()[earlier:]]

    with pytest.raises(TimeoutError):
        job.wait(timeout=1.5)
    assert set(verbs()) <= {"get", "list", "watch"}
    assert len(verbs()) <= 6  # To find, to list and to watch, for the job and for its pods.

    earlier = len(world.api.requests())
    waiting = background(job.wait)
    until(lambda: verbs().count("watch") >= 2)
    network.cut()
    world.api("DELETE", "rayjobs/stuck")
    until(lambda: not world.api.items("rayjobs"))
    network.mend()
    assert (waiting.result().state, waiting.result().reason) == (JobState.CANCELLED, "it was deleted")


def test_start_makes_everything_once_though_the_server_is_busy_and_replies_are_lost(world):
    tries = Counter()

    def answer(method, path, body):
        tries[key := (method, path, json.dumps(body))] += 1
        if tries[key] == 1:
            return 429, b"slow down"
        reply = world.api.open(method, path, body)
        return (502, b"the reply was lost") if tries[key] == 2 else (reply.status, reply.data)

    with gateway(world, answer) as kubeconfig:
        status = RayJob("once", world.executor(image=MISSING_IMAGE, kubeconfig=kubeconfig)).start("true")
    made = [[each["metadata"] for each in world.api.items(plural)] for plural in ("rayjobs", "secrets", "configmaps")]
    [job], [secret], [files] = made
    assert {job["uid"], secret["ownerReferences"][0]["uid"], files["ownerReferences"][0]["uid"]} == {status.id}


def test_start_that_fails_half_way_takes_back_what_it_made(world):
    def answer(method, path, body):
        if path.endswith("configmaps"):
            return 403, b"exceeded quota"
        reply = world.api.open(method, path, body)
        return reply.status, reply.data

    with gateway(world, answer) as kubeconfig, pytest.raises(DeniedError, match="exceeded quota"):
        RayJob("half", world.executor(kubeconfig=kubeconfig)).start("true")
    until(lambda: not world.api.items("rayjobs"))


def test_kubernetes_without_kuberay_is_named(world):
    def answer(method, path, body):
        reply = world.api.open(method, path.replace("ray.io", "absent.example.com"), body)
        return reply.status, reply.data

    with gateway(world, answer) as kubeconfig, pytest.raises(RefusedError, match="install the KubeRay operator"):
        RayJob("demo", world.executor(kubeconfig=kubeconfig)).status()


def test_job_that_the_operator_finds_invalid_fails_with_its_message(world):
    world.operator.refusals["invalid"] = "a rule of a later release"
    job = RayJob("invalid", world.executor())
    job.start("true")
    status = job.wait(timeout=60)
    assert (status.exit_code, status.reason) == (1, "ValidationFailed: a rule of a later release")


def test_job_that_is_stopped_while_a_queue_holds_it_does_not_run_once_admitted(world):
    job = RayJob("held", world.executor(nodes=0))
    [held, *_] = job.start("true", dryrun=True)
    world.api("POST", "rayjobs", {**held, "spec": {**held["spec"], "suspend": True}})

    def deployment():
        return world.api("GET", "rayjobs/held").get("status", {}).get("jobDeploymentStatus")

    until(lambda: deployment() == "Suspended")
    assert job.status().state is JobState.QUEUED
    job.stop()
    world.api("PATCH", "rayjobs/held", {"spec": {"suspend": False}})
    until(lambda: deployment() == "Failed")
    assert job.wait().state is JobState.CANCELLED


def test_resource_of_another_tool_is_neither_listed_nor_replaced_nor_stopped(world):
    cluster = RayCluster("theirs", world.executor(nodes=0))
    [theirs, *_] = cluster.start(dryrun=True)
    made = world.api("POST", "rayclusters", {**theirs, "metadata": {"name": "theirs"}})
    with pytest.raises(RefusedError, match="a RayCluster named theirs already exists, and is not nodeagent's"):
        cluster.start()
    cluster.stop()
    assert cluster.executor.list_all() == []
    assert [each["metadata"]["uid"] for each in world.api.items("rayclusters")] == [made["metadata"]["uid"]]


@pytest.mark.parametrize(
    ("user", "error", "message"),
    [("nobody", UnknownCallerError, "does not accept the credentials"), ("stranger", DeniedError, "has the Role")],
)
def test_credentials_that_do_not_suffice_are_named(world, user, error, message):
    with pytest.raises(error, match=message):
        RayJob("demo", world.executor(kubeconfig=world.api.kubeconfig(user))).start("true")


def test_cluster_whose_pre_ray_command_fails_gives_up_its_pods_and_keeps_the_output(world):
    cluster = RayCluster("broken", world.executor())
    with pytest.raises(NodeagentError, match=r"did not start: pod broken-.* exited with code 3"):
        cluster.start(pre_ray_start_commands=["echo no driver; (exit 3)"])
    until(lambda: not ray_pods(world))
    assert (cluster.status().exit_code, cluster.logs()) == (3, "no driver\n")


def test_forward_outlives_a_broken_connection_and_the_head_itself(world, network):
    cluster, port = RayCluster("web", world.executor(nodes=0, kubeconfig=network.kubeconfig)), free_port()
    serve = ["cat /proc/sys/kernel/random/uuid > id", f"python -m http.server {port} --bind ${{RAY_ADDRESS%:*}}"]
    with suppress(TimeoutError):
        cluster.start(timeout=0, pre_ray_start_commands=serve)
    with cluster.port_forward(0, port) as forward:

        def head():
            with suppress(OSError), urllib.request.urlopen(f"{forward.url}/id") as reply:
                return reply.read()

        first = until(head)
        network.cut()
        network.mend()
        assert head() == first
        world.api("DELETE", f"pods/{ray_pods(world)[0]}")
        until(lambda: head() not in (None, first))


@pytest.mark.long
def test_cluster_is_ready_only_with_its_workers_and_takes_its_jobs_with_it(world, network, background, tmp_path):
    executor = world.executor(nodes=1, kubeconfig=network.kubeconfig, **volume(data := tmp_path / "data"))
    cluster, job = RayCluster("host", executor), RayJob("guest", executor, "host")
    gate = "[[ $HOSTNAME = *head* ]] || until [ -e /data/go ]; do touch /data/waiting; sleep 0.1; done"
    starting = background(cluster.start, pre_ray_start_commands=[gate])
    until((data / "waiting").exists, timeout=200)
    assert status_saying("1 of 2 pods are ready", cluster).state is JobState.PREPARING
    assert not starting.done()
    (data / "go").touch()
    assert starting.result().reason == "all 2 pods are ready"

    script = "#!/bin/sh\nwc -c < link; until [ -e /data/more ]; do sleep 0.1; done; echo é; echo é; sleep inf"
    code = packages.write(tmp_path / "code", {"run.sh": script})
    (code / "run.sh").chmod(0o755)
    (code / "weights").write_bytes(random.Random(0).randbytes(2_000_000))
    (code / "link").symlink_to("weights")
    job.start("./run.sh", code)
    lines = executor.logs("job", "guest", follow=True)
    assert next(lines) == "2000000\n"
    network.cut()
    (data / "more").touch()
    network.mend()
    assert [next(lines), next(lines)] == ["é\n"] * 2

    changes = executor.watch("job", "guest")
    assert not next(changes).state.ended
    cluster.stop()
    assert ([*changes][-1].state, [*lines]) == (JobState.CANCELLED, [])


@pytest.mark.long
def test_run_with_a_volume_starts_in_its_workdir_and_ctrl_c_frees_the_pods_and_keeps_the_log(world, shell, tmp_path):
    shell.configure(world.target_toml("k8s", nodes=0, env_vars={"A": "$(PATH) $$"}, **volume(tmp_path / "data")))
    shell.write({".git/HEAD": "", "sub/here.txt": "from the workdir\n"})
    command = 'cp here.txt /data && echo "$A"; sleep inf'
    run = shell.start("run", "--target", "k8s", "--name", "train", "--shell", "--", command, cwd="sub")
    assert run.stdout.readline() == "$(PATH) $$\n"
    assert (tmp_path / "data/here.txt").read_text() == "from the workdir\n"
    run.send_signal(signal.SIGINT)
    finish(run, 130)
    job = RayJob("train", world.executor())
    assert (job.status().state, job.logs(), ray_pods(world)) == (JobState.CANCELLED, "$(PATH) $$\n", [])


@pytest.mark.long
def test_time_limit_ends_the_job_with_124(world, shell):
    shell.configure(world.target_toml("k8s", nodes=0))
    ended = shell("run", "--target", "k8s", "--time", "1s", "--", "sleep", "inf", code=124)
    assert "failed: it reached its time limit of 1 s" in ended.stderr
    until(lambda: not ray_pods(world))


def test_ray_commands_report_a_failed_setup_and_remove_the_cluster(world, shell):
    shell.configure(world.target_toml("k8s"))
    shell.write({"setup.sh": "echo no module; false"})
    assert "no module" in shell("ray", "start", "dev", "--target", "k8s", "--setup", "setup.sh", code=1).stderr
    assert "the cluster dev is failed" in shell("ray", "env", "dev", "--target", "k8s", code=2).stderr
    shell("ray", "stop", "dev", "--target", "k8s")
    assert world.api.items("rayclusters") == []
