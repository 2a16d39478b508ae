"""The daemons as processes and as gRPC servers."""

import json
import signal
import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from nodeagent.model.spec import Code, GroupSpec, JobSpec, Shape
from nodeagent.wire.convert import to_wire
from nodeagent.wire.v1 import agent_pb2, agent_pb2_grpc, control_pb2, coordinator_pb2, coordinator_pb2_grpc, job_pb2
from tests.support.shell import SCRIPTS, alive, finish, kill, wait_for
from tests.support.waiting import until

pytestmark = pytest.mark.slow


def dial(shell, daemon, endpoint="grpc", token="token"):
    folder = shell.home / "state" / "local" / daemon
    channel = grpc.insecure_channel(json.loads((folder / "endpoints.json").read_text())[endpoint])
    return channel, [("authorization", f"Bearer {(folder / token).read_text().strip()}")]


def test_local_up_is_repeatable_and_every_listing_says_simulated(fleet):
    assert fleet.up() == fleet.up("--simulate", "2x4:H100")
    assert "already up with --simulate 2x4:h100" in fleet("local", "up", "--simulate", "3x4", code=2).stderr
    fleet.running("sleep", "inf")
    for listing in ("nodes", "gpus", "jobs"):
        assert all("simulated" in line for line in fleet(listing).stdout.splitlines()[1:])
        assert {row["simulated"] for row in fleet.json(listing)} == {True}


def test_local_down_ends_jobs_and_daemons_and_the_next_fleet_has_only_its_own_nodes(shell):
    daemons = shell.up("--simulate", "2x1")
    job = shell.running("sleep", "inf")
    kill(daemons["coordinator"], daemons["sim-0"])
    shell("local", "down")
    assert not any(map(alive, [job.workers[0].pid, *daemons.values()]))
    assert "no fleet is up\n  try: nodeagent local up" in shell("jobs", code=1).stderr
    shell.up("--simulate", "1x2")
    assert [(node["name"], node["gpus"]) for node in shell.json("nodes")] == [("sim-0", 2)]
    assert [each["state"] for each in shell.json("jobs", "--all")] == ["cancelled"]


def test_attempt_outlives_its_agent_and_its_exit_code_and_lines_are_kept(shell, tmp_path):
    daemons = shell.up("--simulate", "1x2")
    quitter = shell.running("python", "-c", f"{wait_for(tmp_path / 'quit')}print('last words'); exit(7)")
    survivor = shell.running("sleep", "inf")
    kill(daemons["sim-0"])
    until(lambda: shell.json("nodes")[0]["state"] == "unreachable")
    (tmp_path / "quit").touch()
    until(lambda: not alive(quitter.workers[0].pid))
    assert shell.up()["coordinator"] == daemons["coordinator"]
    shell("wait", quitter.id, code=7)
    assert shell("logs", quitter.id).stdout == "last words\n"
    assert alive(survivor.workers[0].pid)
    shell("cancel", "--wait", survivor.id)
    assert not alive(survivor.workers[0].pid)


@pytest.mark.parametrize("daemon", ["coordinator", "sim-0"])
def test_run_carries_on_across_a_restart_with_every_line_once(shell, tmp_path, daemon):
    daemons = shell.up("--simulate", "1x1")
    program = f"print('before')\n{wait_for(tmp_path / 'during')}print('during')\n{wait_for(tmp_path / 'after')}exit(5)"
    run = shell.start("run", "python", "-c", program)
    assert run.stdout.readline() == "before\n"
    queued = shell.submit("true")
    kill(daemons[daemon])
    (tmp_path / "during").touch()
    shell.up()
    assert run.stdout.readline() == "during\n"
    (tmp_path / "after").touch()
    assert finish(run, code=5).stdout == ""
    shell("wait", queued)


@pytest.mark.parametrize(
    "arguments",
    [
        ["coordinator", "--listen", "0.0.0.0:7000"],
        ["coordinator", "--agent-listen", "[::]:7000"],
        ["agent", "--listen", "0.0.0.0:7000"],
        ["agent", "--metrics-listen", "0.0.0.0:7000"],
        ["agent", "--address", "0.0.0.0"],
    ],
)
def test_daemon_refuses_to_listen_beyond_loopback(shell, arguments):
    assert f"{arguments[1]} must be on loopback" in shell(*arguments, code=2).stderr


def test_second_daemon_in_one_folder_and_second_agent_of_one_name_are_refused(fleet, tmp_path):
    assert "another coordinator" in fleet("coordinator", code=2).stderr
    twin = ["agent", "--name", "sim-0", "--simulate", "1x1", "--state-dir", tmp_path / "twin"]
    assert "an agent named sim-0 is already connected" in fleet(*twin, code=2).stderr


def test_fleet_of_hand_started_daemons_is_reached_through_variables(shell, tmp_path):
    state = tmp_path / "coordinator"
    shell.start("coordinator", "--state-dir", state)
    endpoints = json.loads(
        until(lambda: (state / "endpoints.json").exists() and (state / "endpoints.json").read_text())
    )
    join = ["agent", "--simulate", "1x4", "--gpus", "1,3", "--coordinator", endpoints["agents"], "--token-file"]
    assert "the token is missing or wrong" in shell(*join, state / "token", code=2).stderr
    next(line for line in shell.start(*join, state / "agent-token").stderr if "connected: to" in line)
    env = {"NODEAGENT_COORDINATOR": endpoints["grpc"], "NODEAGENT_TOKEN": (state / "token").read_text()}
    assert shell("run", "--gpus", 2, "printenv", "CUDA_VISIBLE_DEVICES", env=env).stdout == "1,3\n"


@pytest.mark.parametrize(
    ("module", "daemon", "endpoint"),
    [
        (coordinator_pb2, "coordinator", "grpc"),
        (control_pb2, "coordinator", "agents"),
        (agent_pb2, "agents/sim-0", "grpc"),
    ],
)
def test_every_rpc_but_health_needs_the_token(fleet, module, daemon, endpoint):
    channel, _ = dial(fleet, daemon, endpoint)
    [service] = module.DESCRIPTOR.services_by_name.values()
    methods = [f"/{service.full_name}/{method.name}" for method in service.methods]
    for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        for metadata in ([], [("authorization", "Bearer wrong")]):
            assert (
                channel.stream_stream(method)(iter([b""]), metadata=metadata).code() is grpc.StatusCode.UNAUTHENTICATED
            )
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service.full_name))
    assert health.status == health_pb2.HealthCheckResponse.SERVING


def test_agent_serves_its_inventory_its_events_and_reflection(fleet):
    channel, metadata = dial(fleet, "agents/sim-0")
    agent = agent_pb2_grpc.AgentStub(channel)
    found = agent.GetInventory(agent_pb2.GetInventoryRequest(), metadata=metadata)
    assert [gpu.uuid for gpu in found.inventory.gpus] == [gpu["uuid"] for gpu in fleet.json("gpus")[:4]]
    assert [reading.uuid for reading in found.readings] == [gpu.uuid for gpu in found.inventory.gpus]

    events = agent.WatchEvents(agent_pb2.WatchEventsRequest(), metadata=metadata)
    events.initial_metadata()
    fleet("run", "true")
    assert [next(events).kind for _ in range(4)] == ["preparing", "prepared", "running", "ended"]
    events.cancel()

    request = reflection_pb2.ServerReflectionRequest(list_services="")
    [reply] = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]), metadata=metadata)
    assert "nodeagent.v1.Agent" in [service.name for service in reply.list_services_response.service]


def test_repeated_submit_makes_one_job_and_a_malformed_one_makes_none(fleet):
    channel, metadata = dial(fleet, "coordinator")
    submit = coordinator_pb2_grpc.CoordinatorStub(channel).SubmitJob
    spec = JobSpec("twice", (GroupSpec(("sleep", "inf"), Shape(gpus=1)),), Code(in_place=str(fleet.cwd)))
    request = coordinator_pb2.SubmitJobRequest(request_id=str(fleet.cwd)[-100:], spec=to_wire(job_pb2.JobSpec, spec))
    assert submit(request, metadata=metadata).id == submit(request, metadata=metadata).id
    for broken in (job_pb2.JobSpec(), job_pb2.JobSpec(name="x", groups=[{}], code={})):
        refusal = submit.future(coordinator_pb2.SubmitJobRequest(request_id="bad", spec=broken), metadata=metadata)
        assert refusal.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert len(fleet.json("jobs")) == 1


def test_bash_completes_commands_flags_and_job_names(fleet):
    fleet.running("--name", "completable", "sleep", "inf")
    script = """
        eval "$(nodeagent completion bash)"
        for line in "nodeagent stat" "nodeagent run --gpus-per-n" "nodeagent logs comple"; do
            COMP_WORDS=($line); COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); COMPREPLY=()
            _nodeagent_completion nodeagent; echo "${COMPREPLY[@]}"
        done"""
    env = fleet.env | {"PATH": f"{SCRIPTS}:{fleet.env['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == [
        "status",
        "--gpus-per-node",
        "completable",
    ]


def test_client_closes_after_a_ctrl_c_that_came_just_as_a_stream_began(fleet):
    program = """
import threading
from nodeagent import Client

def interrupted(thread):
    threading.Thread.start = start
    raise KeyboardInterrupt

with Client() as client:
    start, threading.Thread.start = threading.Thread.start, interrupted
    client.jobs()
"""
    ended = subprocess.run([sys.executable, "-c", program], env=fleet.env, capture_output=True, timeout=60)
    assert ended.returncode == -signal.SIGINT, ended.stderr
