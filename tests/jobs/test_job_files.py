"""Job files, run for real."""

import re
import shutil

import pytest

from tests.support.shell import finish, kill
from tests.support.wheels import REPO

GROUPS = """
command: echo $NODEAGENT_GROUP $RANK $WORD
env: {WORD: no}
groups:
  first: {workers: 2}
  second: {gpus: 0, env: {WORD: 012}}
"""


@pytest.mark.slow
def test_example_learns_from_its_services(fleet):
    shutil.copytree(REPO / "examples/groups", fleet.cwd, dirs_exist_ok=True)
    out = fleet("run", "-f", "job.yaml").stdout
    assert "[trainer rank 0] the policy guesses 7\n" in out
    assert len(re.findall(r"\[inference rank \d\] serving at .*GPUs \[\d\]", out)) == 4
    assert re.search(r"\[reward rank 0\] serving at .*GPUs \[\]", out)


def test_status_and_logs_name_the_groups(fleet):
    fleet.write({"jobs/two.yaml": GROUPS})
    with fleet.client() as client:
        job = client.wait(client.submit(file="jobs/two.yaml", cwd=fleet.cwd)).id
    assert sorted(fleet("logs", job).stdout.splitlines()) == [
        "[first rank 0] first 0 no",
        "[first rank 1] first 1 no",
        "[second rank 0] second 0 012",
    ]
    assert fleet("logs", job, "--rank", 0).stdout == "first 0 no\n"
    assert fleet("logs", job, "--group", "second").stdout == "second 0 012\n"
    assert re.search(r"GROUP +RANK.*\nfirst +0 .*\nfirst +1 .*\nsecond +0 ", fleet("status", job).stdout)


def test_dry_run_shows_every_group_and_its_place_on_a_simulated_fleet(shell):
    shell.write({"job.yaml": GROUPS})
    out = shell("run", "--simulate", "1x4", "--dry-run", "-f", "job.yaml").stdout
    assert re.findall(r"group +(\w+)\n.*\nshape +(\d) bundle", out) == [("first", "2"), ("second", "1")]
    assert "\n  sim-0: GPUs 0,1\n" in out
    assert "job.yaml  (not ignored)" in out


def test_mistake_in_the_file_is_a_refusal(fleet):
    fleet.write({"job.yaml": "command: [a]\nnodez: 2\n"})
    refused = fleet("submit", "-f", "job.yaml", code=2)
    assert refused.stderr == "error: job.yaml:2: nodez is not a setting of a job file\n  try: nodes\n"


def test_filter_that_a_colocated_group_could_not_heed_is_refused(shell):
    shell.write({"job.yaml": "command: [a]\ngroups:\n  train: {}\n  serve: {colocate: train, gpu-memory: 80G}\n"})
    refusal = shell("run", "--dry-run", "-f", "job.yaml", code=2).stderr
    assert "job.yaml:4: in the group serve, gpu-memory has no effect" in refusal


def test_logs_of_groups_on_one_node_resume_each_at_its_own_place(shell):
    line = "echo $WORD; until [ -e go ]; do sleep 0.02; done; echo end"
    shell.write(
        {"job.yaml": f"in-place: true\ncommand: {line}\ngroups: {{a: {{env: WORD=a}}, b: {{env: WORD=longer}}}}"}
    )
    daemons = shell.up("--simulate", "1x2")
    run = shell.start("run", "-f", "job.yaml")
    assert {run.stdout.readline(), run.stdout.readline()} == {"[a rank 0] a\n", "[b rank 0] longer\n"}
    kill(daemons["coordinator"])
    shell.write({"go": ""})
    shell.up()
    assert sorted(finish(run).stdout.splitlines()) == ["[a rank 0] end", "[b rank 0] end"]
