"""Several worker groups in one gang."""

import json
import os
import sys
from pathlib import Path

import pytest

from nodeagent import NotFoundError
from tests.support import packages
from tests.support.shell import alive, finish, kill, wait_for
from tests.support.waiting import until

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
SLEEP = "import time; time.sleep(999)"
SERVE = """
import os, signal, socket, sys
signal.signal(signal.SIGTERM, lambda *_: (print("stopped"), sys.exit(9)))
with socket.create_server((os.environ["VLLM_HOST_IP"], int(os.environ["NODEAGENT_PORT"]))) as server:
    while True:
        with server.accept()[0] as client:
            client.sendall(f"{os.environ['NODEAGENT_GROUP']}/{os.environ['RANK']}".encode())
"""
ASK = """
import os, socket, time
for endpoint in os.environ["NODEAGENT_GROUP_INFERENCE_ENDPOINTS"].split(","):
    host, port = endpoint.split(":")
    while (client := socket.socket()).connect_ex((host, int(port))):
        time.sleep(0.02)
    print(client.recv(100).decode())
"""


def group(program, **settings):
    return {"command": ["python", "-c", program]} | {name.replace("_", "-"): each for name, each in settings.items()}


def submit(shell, *flags, **groups):
    shell.write({"job.yaml": json.dumps({"groups": groups})})
    return shell.submit("-f", "job.yaml", *flags)


def ended(shell, job, state="succeeded"):
    with shell.client() as client:
        status = client.wait(job)
    assert status.state == state, (status.reason, status.failure)
    return status


def outputs(shell, job, **which):
    """By group and rank."""
    found = {}
    with shell.client() as client:
        for chunk in client.logs(job, **which):
            if chunk.rank is not None:
                found[chunk.group, chunk.rank] = found.get((chunk.group, chunk.rank), "") + chunk.data.decode()
    return found


def variables(shell, job):
    ended(shell, job)
    return {worker: json.loads(text) for worker, text in outputs(shell, job).items()}


def test_each_group_has_its_own_ranks_rendezvous_and_variables_and_knows_the_others(fleet):
    groups = {
        "trainer": group(SHOW, nodes=2, gpus_per_node=2),
        "roll-out": group(SHOW, workers=2, gpus_per_worker=1, env={"WHO": "the group"}),
        "reward": group(SHOW, gpus=0),
    }
    fleet.write({"job.yaml": json.dumps({"env": {"WHO": "the job"}, "groups": groups})})
    job = fleet.submit("-f", "job.yaml")
    seen, sizes = variables(fleet, job), {"trainer": 4, "roll-out": 2, "reward": 1}
    workers = {(each.group, each.rank): each for each in ended(fleet, job).workers}
    assert seen.keys() == workers.keys() == {(name, rank) for name, size in sizes.items() for rank in range(size)}
    for (name, rank), env in seen.items():
        assert (env["NODEAGENT_GROUP"], env["RANK"], env["WORLD_SIZE"]) == (name, str(rank), str(sizes[name]))
        assert env["WHO"] == ("the group" if name == "roll-out" else "the job")
        assert env["MASTER_PORT"] == env["PET_MASTER_PORT"] == seen[name, 0]["MASTER_PORT"]
        assert env["CUDA_VISIBLE_DEVICES"] == ",".join(map(str, workers[name, rank].gpus))
        assert env["NODEAGENT_GROUP_TRAINER_SIZE"] == "4"
        assert env["NODEAGENT_GROUP_REWARD_PORT"] == seen["reward", 0]["NODEAGENT_PORT"]
        listed = [f"{seen['roll-out', r]['VLLM_HOST_IP']}:{seen['roll-out', r]['NODEAGENT_PORT']}" for r in range(2)]
        assert env["NODEAGENT_GROUP_ROLL_OUT_ENDPOINTS"] == ",".join(listed)
    counts = ("NODE_RANK", "PET_NNODES", "NODEAGENT_NUM_NODES")
    assert [[seen[worker][name] for name in counts] for worker in (("trainer", 3), ("reward", 0))] == [
        ["1", "2", "2"],
        ["0", "1", "1"],
    ]
    assert len({env[name] for env in seen.values() for name in ("NODEAGENT_PORT", "MASTER_PORT")}) == 7 + 3


def test_services_are_reached_and_then_stopped_and_their_logs_can_be_picked(fleet):
    job = submit(fleet, trainer=group(ASK, gpus=1), inference=group(SERVE, nodes=2, gpus_per_node=1, service=True))
    assert [worker.exit_code for worker in ended(fleet, job).workers] == [0, 9, 9]
    assert outputs(fleet, job, rank=0) == {("trainer", 0): "inference/0\ninference/1\n"}
    assert outputs(fleet, job, group="inference") == {("inference", rank): "stopped\n" for rank in range(2)}
    assert outputs(fleet, job, group="inference", rank=1) == {("inference", 1): "stopped\n"}
    with pytest.raises(NotFoundError, match=r"the group inference of job \w+ has no rank 2; its ranks are 0 to 1"):
        outputs(fleet, job, group="inference", rank=2)


def test_service_that_fails_stops_the_gang_and_is_named(fleet):
    crash = f"import os\nif os.environ['RANK'] == '1': raise SystemExit(3)\n{SLEEP}"
    job = submit(fleet, trainer=group(SLEEP, gpus=2), inference=group(crash, workers=2, service=True))
    failure = ended(fleet, job, "failed").failure
    assert (failure.message, failure.group, failure.rank) == ("rank 1 of inference exited with code 3", "inference", 1)


def test_group_or_service_that_exits_with_0_early_leaves_the_rest_running(fleet, tmp_path):
    early = {"loader": group("", nodes=2, gpus_per_node=1), "cache": group("", gpus=0, service=True)}
    job = submit(fleet, trainer=group(wait_for(tmp_path / "go"), gpus=1), **early)
    with fleet.client() as client:
        status = next(s for s in client.watch(job) if [w.exit_code for w in s.workers] == [None, 0, 0, 0])
    assert alive(status.workers[0].pid)
    (tmp_path / "go").touch()
    assert [worker.exit_code for worker in ended(fleet, job).workers] == [0, 0, 0, 0]


def test_colocated_group_divides_its_hosts_gpus_which_are_counted_once(fleet):
    fleet.write({"setup.sh": 'export ON_THE_NODE="$CUDA_VISIBLE_DEVICES"'})
    inference = group(SHOW, workers=2, gpus_per_worker=2, colocate="trainer")
    job = submit(fleet, "--setup", "setup.sh", trainer=group(SHOW, nodes=1), inference=inference)
    seen = variables(fleet, job)
    assert [seen["inference", rank]["CUDA_VISIBLE_DEVICES"] for rank in range(2)] == ["0,1", "2,3"]
    assert {(env["ON_THE_NODE"], env["NODEAGENT_NODE"]) for env in seen.values()} == {
        ("0,1,2,3", seen["trainer", 0]["NODEAGENT_NODE"])
    }
    assert ended(fleet, job).gpu_count == 4


def test_setup_script_is_sourced_once_and_every_group_keeps_its_venv_and_its_variables(fleet, tmp_path):
    script = f"echo >> {tmp_path}/runs; export PATH=/tools:$PATH PYTHONPATH=/lib A=script B=script; unset LANG"
    fleet.write({"setup.sh": script})
    other = group(SHOW, gpus=1, colocate="first", interpreter=sys.executable, env={"A": "own"})
    seen = variables(fleet, submit(fleet, "--setup", "setup.sh", first=group(SHOW, gpus=1), other=other))
    first, other = seen["first", 0], seen["other", 0]
    assert (tmp_path / "runs").read_text() == "\n"
    assert (first["A"], other["A"], other["B"], "LANG" in other) == ("script", "own", "script", False)
    assert first["PATH"].startswith(first["VIRTUAL_ENV"])
    assert other["PATH"].startswith(os.path.dirname(sys.executable))
    assert "/tools" in other["PATH"]
    assert f"{first['VIRTUAL_ENV']}/" not in other["PATH"]
    assert first["PYTHONPATH"] == "/lib"
    assert other["PYTHONPATH"].startswith("/lib:")
    assert first["NODEAGENT_CACHE_DIR"] != other["NODEAGENT_CACHE_DIR"]


def test_python_that_the_setup_script_chooses_is_every_groups(fleet, tmp_path):
    (packages.write(tmp_path / "conda", {"python": "#!/bin/sh\necho chosen"}) / "python").chmod(0o755)
    fleet.write({"setup.sh": f"export PATH={tmp_path}/conda:$PATH"})
    other = group("", gpus=1, colocate="first", interpreter=sys.executable)
    ended(fleet, job := submit(fleet, "--setup", "setup.sh", first=group("", gpus=1), other=other))
    assert list(outputs(fleet, job).values()) == ["chosen\n"] * 2


def test_chatty_service_does_not_hide_a_stall_and_every_groups_stacks_are_saved(fleet):
    chatter = group("import time\nwhile True: print('healthy'); time.sleep(0.1)", gpus=1, service=True)
    status = ended(fleet, submit(fleet, "--stall", "2s", trainer=group(SLEEP, gpus=1), server=chatter), "failed")
    assert status.failure.code == "stalled"
    files = {file for node in status.nodes for file in Path(node.output_dir, "stacks", "attempt-1").iterdir()}
    assert {file.name for file in files} == {f"{each.group}-rank-0-on-{each.node}.txt" for each in status.workers}
    assert all("in <module>" in file.read_text() for file in files)


def test_silent_service_neither_stalls_the_job_nor_dies_of_the_warning(fleet):
    trainer = "import signal, time\nsignal.signal(signal.SIGUSR1, lambda *_: print('warned'))\n"
    trainer += "while True: print(); time.sleep(0.1)"
    flags = ["--stall", "2s", "--time", "4s", "--signal", "USR1@1s"]
    job = submit(fleet, *flags, trainer=group(trainer, nodes=1), server=group(SLEEP, nodes=1, service=True))
    assert ended(fleet, job, "failed").failure.code == "time_limit"
    assert "warned" in outputs(fleet, job)["trainer", 0]


@pytest.mark.slow
def test_nodes_that_wait_for_each_others_resolutions_agree_and_build_only_their_own_venvs(shell, tmp_path):
    for version in ("1.0", "1.5", "2.0"):
        packages.wheel(tmp_path / "links", "dep", version)
    shell.write({"any.txt": "dep", "old.txt": "dep==1.0", "own.txt": "dep==1.5"})
    shell.env["UV_FIND_LINKS"] = str(tmp_path / "links")
    shell.up("--simulate", "2x4")
    program = "import dep; print(dep.VERSION)"
    job = submit(
        shell,
        a=group(program, gpus=1, requirements="old.txt", on_node="sim-1"),
        b=group(program, nodes=2, gpus_per_node=1, requirements="any.txt"),
        c=group(program, gpus=1, requirements="old.txt", on_node="sim-0"),
        d=group(program, gpus=1, requirements="own.txt", on_node="sim-1"),
    )
    ended(shell, job)
    versions = {worker: text.strip() for worker, text in outputs(shell, job).items()}
    assert versions == {("a", 0): "1.0", ("b", 0): "2.0", ("b", 1): "2.0", ("c", 0): "1.0", ("d", 0): "1.5"}
    assert [venv["node"] for venv in shell.json("venv", "list")].count("sim-0") == 2


def test_addresses_and_followed_logs_survive_restarts_of_the_coordinator(shell, tmp_path):
    coordinator = shell.up("--simulate", "2x1")["coordinator"]
    hold = f"touch {tmp_path}/held; until [ -e {tmp_path}/prepare ]; do sleep 0.02; done"
    shell.write({"setup.sh": f'if [ "$NODEAGENT_GROUP" = trainer ]; then {hold}; fi'})
    trainer = group(f"{ASK}{wait_for(tmp_path / 'go')}", gpus=1)
    inference = group(f"print('listening on its port')\n{SERVE}", gpus=1, service=True)
    job = submit(shell, "--setup", "setup.sh", trainer=trainer, inference=inference)
    until((tmp_path / "held").exists)
    kill(coordinator)
    (tmp_path / "prepare").touch()
    coordinator = shell.up()["coordinator"]
    follower = shell.start("logs", "-f", job)
    lines = [follower.stdout.readline() for _ in range(2)]
    kill(coordinator)
    (tmp_path / "go").touch()
    shell.up()
    text = "".join(lines) + finish(follower).stdout
    assert [text.count(words) for words in ("listening on its port", "inference/0\n", "stopped")] == [1, 1, 1]
    ended(shell, job)
