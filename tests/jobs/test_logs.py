import random

from tests.support.shell import finish, kill, wait_for


def test_each_ranks_log_is_byte_exact(fleet):
    program = "import os, random, sys; sys.stdout.buffer.write(random.Random(os.environ['RANK']).randbytes(3_000_000))"
    job = fleet.submit("--nodes", 2, "--gpus-per-node", 1, "python", "-c", program)
    followed = fleet("logs", job, "--rank", 0, "-f", text=False).stdout
    fleet("wait", job)
    assert followed == random.Random("0").randbytes(3_000_000)
    assert fleet("logs", job, "--rank", 1, text=False).stdout == random.Random("1").randbytes(3_000_000)


def test_stdout_and_stderr_stay_in_order_even_when_reopened(fleet):
    assert fleet("run", "--shell", "echo 1; echo 2 > /dev/stderr; echo 3 | tee /dev/stdout").stdout == "1\n2\n3\n3\n"


def test_progress_bar_appears_while_its_line_is_unfinished(fleet, tmp_path):
    program = f"print('\\r50%', end='')\n{wait_for(tmp_path / 'go')}print('\\r100%')"
    run = fleet.start("run", "python", "-c", program, text=False, bufsize=0)
    assert run.stdout.read(100) == b"\r50%"
    (tmp_path / "go").touch()
    assert finish(run).stdout == b"\r100%\n"


def test_all_ranks_output_is_prefixed_and_whole(fleet):
    job = fleet.submit("--workers", 8, "seq", 2000)
    fleet("wait", job)
    lines = fleet("logs", job).stdout.splitlines()
    assert lines == [f"[rank {rank}] {number}" for rank in range(8) for number in range(1, 2001)]
    assert "has no rank 8; its ranks are 0 to 7" in fleet("logs", job, "--rank", 8, code=2).stderr
    assert "has no group 'other'" in fleet("logs", job, "--group", "other", code=2).stderr


def test_offline_node_is_shown_as_offline_not_as_an_empty_log(shell):
    daemons = shell.up("--simulate", "2x1")
    shell("run", "--name", "both", "--nodes", 2, "echo", "hello")
    kill(daemons["sim-0"])
    result = shell("logs", "both", code=1)
    assert result.stdout == "[rank 0] hello\n[rank 1] hello\n"  # The first from the coordinator's own copy.
    assert "sim-0 is offline" in result.stderr
