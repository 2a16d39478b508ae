"""Pods that organise themselves, and what is seen of them. Ray is a fake here; the contract runs the real one."""

import json
import socket

import pytest

from nodeagent import JobState, NotFoundError, RayCluster, RayJob
from nodeagent.backends.work import Kind, Work
from tests.backends.dgx.tenant import Fault
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SIDES = pytest.mark.parametrize("side", ["executor", "inside"])
ECHO = (
    "import socket; c = socket.create_server(('127.0.0.1', 7000)); open('up', 'w')\n"
    "while s := c.accept()[0]: s.sendall(s.makefile('rb').read(300_000)); s.close()"
)


def running(executor, command="sleep inf"):
    job = RayJob("j", executor)
    job.start(command)
    until(lambda: job.status().state is JobState.RUNNING)
    return job


def exit_codes(tenant):
    pods = tenant.named("na-job-j").pods
    until(lambda: None not in [pod.exit_code for pod in pods])
    return [pod.exit_code for pod in pods]


@pytest.mark.parametrize(
    ("asked", "forced", "hosts"),
    [
        (True, False, ["master-0", "worker-0", "worker-1"]),
        (False, False, ["worker-0", "worker-1", "worker-2"]),
        (False, True, ["master-0", "worker-0", "worker-1", "worker-2"]),
    ],
)
def test_rank_comes_from_the_hostname_and_all_join_one_head(world, tenant, asked, forced, hosts):
    tenant.always_a_master = forced
    job = RayJob("j", world.inside(nodes=3, gpus_per_node=8, master_pod=asked, env_vars={"A": "$(HOME) $$"}))
    setup = ['hostname > "host-$NODEAGENT_NODE_RANK"', "ulimit -n 777"]
    job.start('cat host-*; ulimit -n; printf %s "$A ${WORLD_SIZE-}"', pre_ray_start_commands=setup)
    assert job.wait(60).exit_code == 0
    assert job.logs().splitlines() == [*(f"na-job-j-{host}" for host in hosts), "777", "$(HOME) $$ "]
    head, *workers = (path.read_text().split() for path in sorted(world.pvc.rglob("rank-*.log")))
    assert {"--head", "--num-gpus=8", "--node-ip-address=127.0.0.2"} <= set(head)
    assert all({"--address=127.0.0.2:6379", "--num-gpus=8"} <= set(worker) for worker in workers)
    assert tenant.named("na-job-j").body["spec"]["compute"]["largeShmRequest"] is True


def test_resumed_workload_is_not_misled_by_the_files_of_its_first_run(world, tenant):
    job = running(world.inside(), "test -e again || sleep inf; echo second")
    job.stop()
    [stale] = world.pvc.rglob("head.json")
    before = json.loads(stale.read_text())
    (stale.parent / "code/again").touch()
    tenant.named("na-job-j").start()
    assert (job.wait(60).exit_code, exit_codes(tenant), job.logs()) == (0, [0, 0], "second\n")
    assert json.loads(stale.read_text()) != before


@pytest.mark.parametrize(
    ("work", "code", "said"),
    [
        ({"command": "printf oops; exit 42"}, 42, "oops"),
        ({"command": "echo no", "setup": '[ "$NODEAGENT_NODE_RANK" != 2 ] || { echo bad; exit 5; }'}, 5, "bad\n"),
        ({"command": "echo no", "setup": r"head -c 9000 /dev/zero | tr '\0' '\33'; exit 6"}, 6, "\33" * 9000),
        ({"command": "echo zzz; sleep inf", "time_limit": 1}, 124, "zzz\n"),
    ],
    ids=["command", "set-up of one rank", "set-up with much to say", "time limit"],
)
def test_failure_ends_every_pod_with_its_code(world, tenant, work, code, said):
    executor = world.executor(nodes=3)
    executor.start(Work(Kind.JOB, "j", **work))
    status = (job := RayJob("j", executor)).wait(60)
    assert (status.state, status.exit_code, exit_codes(tenant), job.logs()) == (JobState.FAILED, code, [code] * 3, said)


@pytest.mark.parametrize(
    ("rank", "process", "reason"),
    [(0, None, "the head's pod died"), (0, "gcs_server", "gcs_server died"), (1, None, "the pod of rank 1 died")],
)
def test_death_of_a_pod_or_of_ray_ends_the_others(world, tenant, rank, process, reason):
    job = running(world.inside(nodes=3))
    pod = tenant.named("na-job-j").pods[rank]
    next(each for each in pod.processes() if process in (None, each.name())).kill()
    status = job.wait(60)
    assert (status.exit_code, exit_codes(tenant)[2], reason in status.reason) == (1, 1, True)


def test_pod_that_starts_after_a_worker_has_failed_ends_with_that_code_too(world, tenant):
    def hold_back_the_last(body):
        wait = 'until [ -e "$NODEAGENT_RUN_DIR/failed" ]; do sleep 0.05; done; sleep 1'
        body["spec"]["args"] = f"'case $HOSTNAME in *-worker-1) {wait};; esac; {body['spec']['args'][1:]}"

    tenant.admit = hold_back_the_last
    setup = '[ "$NODEAGENT_NODE_RANK" != 1 ] || { touch ../failed; exit 5; }'
    RayJob("j", world.inside(nodes=3)).start("true", pre_ray_start_commands=[setup])
    assert exit_codes(tenant) == [5] * 3


def test_pods_that_never_become_ready_end_at_the_start_timeout(world, tenant):
    job = RayJob("j", world.inside(start_timeout=1))
    job.start("true", pre_ray_start_commands=["sleep inf"])
    assert "not every pod had joined after 1 s" in job.wait(60).reason
    assert exit_codes(tenant) == [1, 1]


@SIDES
def test_followed_log_outlasts_degraded_and_an_expired_token_and_ends_with_the_workload(world, tenant, side):
    job = running(getattr(world, side)(), "seq 500; until [ -e go ]; do sleep 0.05; done; seq 501 1000; printf é")
    pieces = job.executor.logs(Kind.JOB, "j", follow=True)
    seen = next(pieces)
    workload = tenant.named("na-job-j")
    workload.shown = "Degraded"
    assert (job.status().state, job.status().reason) == (JobState.RUNNING, "the workload is Degraded")
    tenant.expire_tokens()
    workload.shown = None
    next(world.pvc.rglob("code")).joinpath("go").touch()
    assert seen + "".join(pieces) == "".join(f"{number}\n" for number in range(1, 1001)) + "é"
    assert job.status().state is JobState.SUCCEEDED
    assert any("cluster-api" in request for request in tenant.requests) == (side == "executor")


@SIDES
def test_stop_suspends_with_grace_and_keeps_the_log_and_delete_forgets(world, tenant, side):
    job = running(getattr(world, side)(), "trap 'echo saved; exit' TERM; echo up; sleep inf & wait")
    until(job.logs)
    job.stop()
    workload = tenant.named("na-job-j")
    assert f"POST /api/v1/workloads/distributed/{workload.id}/suspend" in tenant.requests
    assert (job.status().state, job.status().exit_code, workload.pods) == (JobState.CANCELLED, 143, [])
    assert job.logs() == "up\nsaved\n"
    job.executor.delete("j")
    with pytest.raises(NotFoundError):
        job.status()
    until(lambda: not tenant.workloads)


def test_cluster_forwards_large_streams_across_tokens_and_is_deleted(world, tenant):
    cluster = RayCluster("c", world.inside(env_vars={"ECHO": ECHO}))
    setup = ['if [ "$NODEAGENT_NODE_RANK" = 0 ]; then python -c "$ECHO" & fi']
    assert cluster.start(timeout=60, pre_ray_start_commands=setup).state is JobState.RUNNING
    until(lambda: list(world.pvc.rglob("up")))
    port, data = cluster.port_forward(0, 7000).port, bytes(range(250)) * 1200

    def echo():
        tenant.expire_tokens()
        with socket.create_connection(("127.0.0.1", port), timeout=60) as stream:
            stream.sendall(data)
            stream.shutdown(socket.SHUT_WR)
            return stream.makefile("rb").read()

    assert [echo() == data, echo() == data] == [True, True]
    pods = tenant.named("na-ray-c").pods
    cluster.stop()
    assert (tenant.workloads, [pod.exit_code for pod in pods]) == ({}, [143, 143])


def test_cluster_ends_at_its_time_limit(world):
    executor = world.inside(nodes=1)
    executor.start(Work(Kind.CLUSTER, "c", time_limit=0.1))
    *_, last = executor.watch(Kind.CLUSTER, "c", timeout=30)
    assert (last.state, last.exit_code) == (JobState.FAILED, 124)


def test_cluster_that_is_not_scheduled_times_out_with_the_reason(world, tenant):
    tenant.unschedulable = {"distributed"}
    with pytest.raises(TimeoutError, match=r"queued.*over its quota"):
        RayCluster("c", world.inside()).start(timeout=0.1)


def test_one_node_is_a_distributed_workload_too_and_its_name_is_free_once_it_has_ended(world, tenant):
    job = RayJob("j", world.inside(nodes=1))
    for word in ("first", "second"):
        job.start(f"ls; touch left-over; echo {word}")
        assert (job.wait(60).state, job.logs()) == (JobState.SUCCEEDED, f"{word}\n")
    assert [pod.name for workload in tenant.workloads.values() for pod in workload.pods] == ["na-job-j-worker-0"]


def test_job_deleted_while_its_log_is_being_asked_for_ends_as_cancelled(world, tenant):
    job = running(world.executor(nodes=1, retry_time=20))
    tenant.faults.append(Fault("logs/download", 500, meanwhile=tenant.workloads.clear))
    status = job.wait(60)
    assert (status.state, status.exit_code) == (JobState.CANCELLED, 143)
