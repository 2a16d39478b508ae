"""Arrays, chains, filters and priorities, as a user meets them."""

import re
import signal

import pytest

from tests.ray_jobs.test_intake import intake  # noqa: F401
from tests.support.shell import finish, kill, wait_for
from tests.support.waiting import until

INDEX = "$NODEAGENT_ARRAY_INDEX"
WHOLE_FLEET = ("--nodes", 2, "--procs-per-node", 1)


def column(table, title):
    header, *rows = table.splitlines()
    return [row[header.index(title) :].split()[0] for row in rows]


def test_embedded_array_shows_every_job_and_exits_with_the_first_failure(shell):
    script = f"echo {INDEX} of $NODEAGENT_ARRAY_SIZE in $NODEAGENT_ARRAY_ID; exit $(({INDEX} * 7))"
    done = shell("run", "--simulate", "1x2", "--array", 3, "--shell", script, code=7)
    array = re.search(r"array (\w+) failed", done.stderr)[1]
    assert sorted(done.stdout.splitlines()) == [f"[{array}_{n} rank 0] {n} of 3 in {array}" for n in range(3)]
    assert f"job {array}_2 failed" in done.stderr
    assert (shell.home / "logs" / array / f"{array}_1/rank-0.log").read_text() == f"1 of 3 in {array}\n"


def test_array_runs_a_few_at_a_time_and_lists_as_one_or_singly(fleet, tmp_path):
    array = fleet.submit("--array", 4, "--max-running", 2, "--name", "sweep", "python", "-c", wait_for(tmp_path / "go"))
    members = [f"{array}_{n}" for n in range(4)]
    with fleet.client() as client:
        until(lambda: [job.state for job in client.jobs(array="sweep")] == ["running"] * 2 + ["queued"] * 2)
    table = fleet("jobs").stdout
    assert column(table, "ID") == [array]
    assert "an array of 4: 2 queued, 2 running" in table
    assert [job["id"] for job in fleet.json("jobs")] == members
    assert column(fleet("status", "sweep").stdout.split("\n\n")[-1], "ID") == members
    assert members[0] in fleet("logs", array, code=2).stderr

    fleet("cancel", members[3])
    (tmp_path / "go").touch()
    fleet("wait", array, code=143)
    assert column(fleet("jobs", "--array", array).stdout, "STATE") == ["succeeded"] * 3 + ["cancelled"]


def test_array_and_its_follower_carry_on_across_a_restart_that_is_mentioned_once(shell, tmp_path):
    daemons = shell.up("--simulate", "1x1")
    run = shell.start(
        "run", "--array", 4, "--name", "sweep", "python", "-c", f"print('up')\n{wait_for(tmp_path / 'go')}"
    )
    assert run.stdout.readline().endswith("_0 rank 0] up\n")
    follower = shell.submit("--after", "sweep", "true")
    kill(daemons["coordinator"])
    (tmp_path / "go").touch()
    shell.up()
    done = finish(run)
    assert (done.stdout.count("up\n"), done.stderr.count("waiting for the coordinator")) == (3, 1)
    shell("wait", follower)


def test_ctrl_c_cancels_a_whole_array(fleet):
    run = fleet.start("run", "--array", 200, "--max-running", 1, "--name", "many", "--shell", "echo up; sleep 600")
    assert run.stdout.readline().endswith("_0 rank 0] up\n")
    run.send_signal(signal.SIGINT)
    assert "incomplete" not in finish(run, 130).stderr
    assert [job["state"] for job in fleet.json("jobs", "--array", "many")] == ["cancelled"] * 200


@pytest.mark.parametrize(("code", "fate"), [(0, "succeeded"), (3, "cancelled")])
def test_after_needs_success_and_after_any_only_an_end(fleet, tmp_path, code, fate):
    with fleet.client() as client:
        first = client.submit(["python", "-c", wait_for(tmp_path / "go") + f"exit({code})"], name="a", cwd=fleet.cwd)
        second = client.submit(["true"], after=first, cwd=fleet.cwd)
        third = fleet.submit("--after-any", "a", "true")
        assert [job.id for job in client.jobs(state="queued")] == [second.id, third]
        (tmp_path / "go").touch()
        assert (client.wait(second).state, client.wait(third).state) == (fate, "succeeded")
        assert client.status(third).started_at >= client.status(first).ended_at


@pytest.mark.parametrize("flags", [(), ("--array", 2)], ids=["a job", "an array"])
def test_submit_says_that_what_was_to_come_first_has_already_failed(fleet, flags):
    with fleet.client() as client:
        first = client.wait(client.submit(["false"], cwd=fleet.cwd)).id
    assert (
        f"since job {first}, which it was to follow, failed" in fleet("submit", "--after", first, *flags, "true").stderr
    )


def test_cancel_of_a_whole_chain_starts_none_of_it(fleet):
    with fleet.client() as client:
        busy = client.submit(["sleep", "600"], cwd=fleet.cwd)
        first = client.submit(["true"], after=busy, cwd=fleet.cwd)
        second = client.submit(["true"], after_any=first, cwd=fleet.cwd)
        fleet("cancel", first.id, second.id)
        assert (client.status(second).state, client.status(second).attempt) == ("cancelled", None)


def test_filters_choose_the_node_or_refuse_the_job(fleet):
    assert fleet("run", "--exclude-node", "other,*-0", "--shell", "echo $NODEAGENT_NODE").stdout == "sim-1\n"
    model = fleet.json("gpus")[0]["model"]
    assert "\n  sim-1: GPUs " in fleet("run", "--dry-run", "--on-node", "sim-1", "--gpu-model", model, "true").stdout
    for flag, value in (("--gpu-model", "z9000"), ("--gpu-memory", "900G"), ("--node-label", "rack=none")):
        assert value.removesuffix("G") in fleet("submit", flag, value, "true", code=2).stderr


def test_dry_run_shows_how_a_time_was_read_and_forecasts_only_an_arrays_first_job(fleet):
    rehearsed = fleet("submit", "--dry-run", "--array", 20, "--time", 30, "true").stdout
    assert "\ntime limit 30s\n" in rehearsed
    assert "for its first job, it would start at once" in rehearsed


def test_waiting_jobs_show_their_turn_and_update_changes_it(fleet):
    busy = fleet.running(*WHOLE_FLEET, "--time", "1h", "sleep", 600)
    low, high = (
        fleet.submit(*WHOLE_FLEET, "--time", "1h", "--name", f"turn-{n}", "--priority", n, "true") for n in (-1, 1)
    )
    table = fleet("jobs", "--name", "turn-*", "--state", "queued", "--user", busy.user).stdout
    assert [column(table, title) for title in ("ID", "PRIORITY", "POSITION")] == [[low, high], ["-1", "1"], ["2", "1"]]
    assert "at priority 5" in fleet("update", low, "--priority", 5).stderr
    assert re.search(r"priority +5\nposition +1\nstarts by +\d{4}-", fleet("status", low).stdout)
    assert fleet.json("jobs", "--user", "nobody-at-all") == []
    assert "try: queued" in fleet("jobs", "--state", "queud", code=2).stderr
    assert "try: queued" in fleet("jobs", "--state", "PENDING", code=2).stderr

    rehearsed = fleet("submit", "--dry-run", "true").stdout
    assert "\nforecast " in rehearsed
    assert "  sim-" not in rehearsed
    assert len(fleet.json("jobs")) == 3


def test_run_does_not_report_each_move_of_the_queue(fleet):
    with fleet.client() as client:
        busy = fleet.running(*WHOLE_FLEET, "sleep", 600)
        ahead = [client.submit(["true"], nodes=2, priority=1, cwd=fleet.cwd) for _ in range(6)]
        run = fleet.start("run", *WHOLE_FLEET, "true")
        job = re.match(r"job (\w+): ", run.stderr.readline())[1]
        for each in ahead[:0:-1]:
            client.cancel(each)
        assert client.status(job).position == 2
        client.cancel(job)
        assert f"job {job}: " not in run.stderr.read()
        assert client.status(busy).state == "running"


def test_ray_submission_takes_the_flags_of_one_job_and_is_never_an_array(intake):  # noqa: F811
    spec = intake({"a": ""}, flags={"priority": -2, "on_node": ["a,b"]}, defaults={"array": 3})[0].spec
    assert (spec.priority, spec.group.shape.only_nodes, spec.array) == (-2, ("a", "b"), None)
    assert "array in the metadata is not supported" in intake({"a": ""}, flags={"array": 2})[0].refusal
