"""What a plain job's processes are given."""

import json
import os
import resource
import socket
import sys

import pytest

from tests.support.shell import finish, wait_for
from tests.support.waiting import until

PRINT_ENV = ["python", "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


def environments(shell, *flags, **options):
    out = shell("run", *flags, "--", *PRINT_ENV, **options).stdout
    found = [json.loads(line[line.index("{") :]) for line in out.splitlines()]
    return sorted(found, key=lambda env: int(env["RANK"]))


def columns(envs, *names):
    return [tuple(env[name] for name in names) for env in envs]


def test_node_layout_gives_torchruns_variables(fleet):
    envs = environments(fleet, "--nodes", 2, "--gpus-per-node", 2)
    assert columns(envs, "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "NODEAGENT_NODE") == [
        ("0", "0", "0", "0", "sim-0"),
        ("1", "1", "0", "0", "sim-0"),
        ("2", "0", "1", "1", "sim-1"),
        ("3", "1", "1", "1", "sim-1"),
    ]
    same = ["WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "NODEAGENT_NUM_NODES", "NODEAGENT_ATTEMPT"]
    assert set(columns(envs, *same, "CUDA_DEVICE_ORDER")) == {("4", "2", "127.0.0.2", "2", "1", "PCI_BUS_ID")}
    assert len(set(columns(envs, "MASTER_PORT", "NODEAGENT_JOB_ID", "NODEAGENT_OUTPUT_DIR"))) == 1


def test_workers_see_their_own_gpu_and_a_nodes_ranks_see_the_groups_but_never_another_jobs(shell):
    shell.up("--simulate", "1x8")
    shell.running("--gpus", 2, "--", "sleep", "inf")
    alone = environments(shell, "--workers", 4)
    together = environments(shell, "--nodes", 1, "--gpus-per-node", 4)
    assert columns(alone, "CUDA_VISIBLE_DEVICES", "LOCAL_RANK") == [(gpu, "0") for gpu in "4567"]
    assert columns(together, "CUDA_VISIBLE_DEVICES", "LOCAL_RANK") == [("4,5,6,7", rank) for rank in "0123"]
    assert [env["NODEAGENT_GPU_UUIDS"] for env in alone] == [gpu["uuid"] for gpu in shell.json("gpus")[4:]]


def test_default_is_one_worker_with_one_gpu_and_nodes_alone_takes_whole_ones(fleet):
    assert columns(environments(fleet), "WORLD_SIZE", "CUDA_VISIBLE_DEVICES") == [("1", "0")]
    whole = environments(fleet, "--nodes", 2, "--procs-per-node", 1)
    assert columns(whole, "CUDA_VISIBLE_DEVICES", "PET_NPROC_PER_NODE") == [("0,1,2,3", "4")] * 2


def test_worker_without_gpus_has_an_empty_list_not_none(fleet):
    assert environments(fleet, "--gpus", 0)[0]["CUDA_VISIBLE_DEVICES"] == ""


def test_nothing_leaks_in_from_the_submitters_shell_or_the_daemons(fleet):
    fleet.write({"vars.env": "FROM_FILE=1\nBOTH=file\n"})
    [env] = environments(fleet, "--env-file", "vars.env", "--env", "BOTH=flag", env={"SHELL_CANARY": "1"})
    assert (env["FROM_FILE"], env["BOTH"], env["PYTHONNOUSERSITE"], env["HOME"]) == (
        "1",
        "flag",
        "1",
        os.environ["HOME"],
    )
    assert not {"SHELL_CANARY", "DAEMON_CANARY", "NODEAGENT_HOME"} & set(env)


def test_arguments_reach_the_worker_exactly_as_typed(fleet):
    arguments = [b"$RANK", b"two words", b"", b"*", b"--nodes", b"it's", b'"; exit 3', b"\xff\n"]
    program = "import os, sys; print([os.fsencode(each) for each in sys.argv[1:]])"
    assert fleet("run", "--", "python", "-c", program, *arguments).stdout == f"{arguments}\n"


def test_shell_flag_lets_the_command_read_its_rank(fleet):
    out = fleet("run", "--workers", 2, "--shell", "--", "echo rank=$RANK | tr a-z A-Z").stdout
    assert sorted(out.splitlines()) == ["[rank 0] RANK=0", "[rank 1] RANK=1"]


def test_setup_is_sourced_once_per_node_and_its_exports_cannot_widen_the_gpus(fleet, tmp_path):
    script = (
        f'echo $NODEAGENT_NODE >> {tmp_path}/runs\necho loading\nexport MODULE="a b" CUDA_VISIBLE_DEVICES=7\nexit 0\n'
    )
    (fleet.cwd / "setup.sh").write_bytes(script.replace("\n", "\r\n").encode("utf-8-sig"))
    envs = environments(fleet, "--nodes", 2, "--gpus-per-node", 2, "--setup", "setup.sh")
    assert columns(envs, "MODULE", "CUDA_VISIBLE_DEVICES") == [("a b", "0,1")] * 4
    assert sorted((tmp_path / "runs").read_text().split()) == ["sim-0", "sim-1"]


def test_setup_knows_that_it_is_sourced_and_its_output_can_be_read_while_it_runs(fleet, tmp_path):
    script = f'[[ ${{BASH_SOURCE[0]}} != "$0" ]] && echo sourced $#\nuntil [ -e {tmp_path}/go ]; do sleep 0.02; done'
    fleet.write({"setup.sh": script})
    job = fleet.submit("--setup", "setup.sh", "true")
    until(lambda: "[sim-0 setup] sourced 0" in fleet("logs", job).stderr)
    (tmp_path / "go").touch()
    fleet("wait", job)


def test_failed_setup_shows_its_output_and_starts_no_rank(fleet):
    fleet.write({"setup.sh": "echo no such module >&2; false"})
    result = fleet("run", "--setup", "setup.sh", "--", "echo", "started", code=1)
    assert result.stdout == ""
    assert result.stderr.endswith("the set-up script ended with code 1\n  | no such module\n")


def test_secret_reaches_the_worker_and_shows_nowhere_else(fleet, tmp_path):
    program = f"{wait_for(tmp_path / 'go')}\nraise SystemExit('key is ' + os.environ['KEY'])"
    job = fleet.running("--secret", "KEY", "--", "python", "-c", program, env={"KEY": "canary-7f3"})
    command_lines = os.popen("ps -ww -eo args").read()
    (tmp_path / "go").touch()
    assert "key is ***" in fleet("wait", job.id, code=1).stderr
    assert fleet("logs", job.id).stdout == "key is canary-7f3\n"
    daemon_logs = "".join(path.read_text() for path in fleet.home.rglob("daemon.log"))
    assert "canary-7f3" not in command_lines + daemon_logs + fleet("status", job.id, "--json").stdout


def test_jobs_started_at_once_get_different_ports_and_skip_a_busy_one(shell, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        shell.configure(f'[agent]\nports = "{port}-{min(port + 200, 65535)}"')
        shell.up("--simulate", "1x8")
        program = f"import os; print(os.environ['MASTER_PORT'])\n{wait_for(tmp_path / 'go')}"
        with shell.client() as client:
            jobs = [client.submit(["python", "-c", program], cwd=shell.cwd) for _ in range(8)]
        ports = {int(shell.wait_for_output(job, "\n")) for job in jobs}
    assert len(ports) == 8
    assert all(port < each <= port + 200 for each in ports)


def test_each_rank_gets_its_own_nodes_address_and_interfaces(shell):
    shell.start("coordinator")
    for number in (2, 3):
        shell.write({f"{number}.toml": f'[agent]\naddress = "127.0.0.{number}"\nenv.NCCL_SOCKET_IFNAME = "ib{number}"'})
        agent = shell.start("agent", "--config", f"{number}.toml", "--name", f"n{number}", "--simulate", "1x1")
        next(line for line in agent.stderr if "connected: to the coordinator" in line)
    envs = environments(shell, "--nodes", 2)
    assert columns(envs, "MASTER_ADDR", "VLLM_HOST_IP", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") == [
        ("127.0.0.2", "127.0.0.2", "ib2", "lo"),
        ("127.0.0.2", "127.0.0.3", "ib3", "lo"),
    ]


def test_workers_get_a_raised_open_file_limit_and_a_low_hard_one_is_reported(shell):
    shell.up("--simulate", "1x1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096)))
    result = shell("run", "--shell", "--", "ulimit -Sn")
    assert result.stdout == "4096\n"
    assert "the hard limit on open files is 4096" in result.stderr
    assert "the hard limit on open files is 4096" in shell.json("nodes")[0]["reason"]


def test_defaults_come_from_the_fleet_then_the_user_then_the_project_then_the_flags(shell):
    shell.configure(
        """
        [coordinator.defaults]
        nodes = 2
        env = {A = "fleet", B = "fleet", C = "fleet", D = "fleet"}
        [defaults]
        gpus-per-node = 1
        env = {B = "user", C = "user", D = "user"}
        """
    )
    shell.write({"pyproject.toml": '[tool.nodeagent]\nenv-file = "vars"\nenv = {C = "project", D = "project"}'})
    shell.write({"vars": "E=beside pyproject.toml", "sub/keep": ""})
    shell.up("--simulate", "2x2")
    envs = environments(shell, "--env", "D=flag", cwd="sub")
    assert columns(envs, *"ABCDE") == [("fleet", "user", "project", "flag", "beside pyproject.toml")] * 2


def test_cache_dir_is_kept_between_jobs_with_the_same_venv(fleet):
    fleet("run", "--shell", "--", "echo kept > $NODEAGENT_CACHE_DIR/mark")
    assert fleet("run", "--shell", "--", "cat $NODEAGENT_CACHE_DIR/mark").stdout == "kept\n"
    fleet("run", "--interpreter", sys.executable, "--shell", "--", "test ! -e $NODEAGENT_CACHE_DIR/mark")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", 8, "true"], "the largest, sim-0, has 4\n  try: --nodes 2 --gpus-per-node 4"),
        ([], "there is no command to run"),
        (["--env", "CUDA_VISIBLE_DEVICES=3", "true"], "CUDA_VISIBLE_DEVICES is set by nodeagent"),
        (["--secret", "UNSET", "true"], "this shell has no such variable"),
        (["--setup", "absent.sh", "true"], "cannot read"),
        (["--output", "../elsewhere", "true"], "lies outside the project"),
        (["--name", "a:b", "true"], "cannot name a job"),
    ],
)
def test_mistake_is_refused_at_once_with_code_2_and_no_job(fleet, arguments, message):
    stderr = finish(fleet.start("submit", *arguments), code=2).stderr
    assert message in stderr
    assert "Traceback" not in stderr
    assert fleet.json("jobs") == []
