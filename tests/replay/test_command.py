"""`nodeagent replay`, with the real scheduler."""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

# On 2x8, the second job waits for the first to end at 10. The third fits in the gap, but in strict order starts at 30.
GAP = "submit,duration,gpus,time_limit,user\n0,10,8,10,al\n1,20,16,20,bo\n2,5,8,5,al\n"
FIGURES = ("jobs", "mean_wait", "p95_wait", "max_wait", "mean_wait_large", "utilization")


@pytest.fixture
def replay(shell):
    def replay(trace, *flags, fleet="2x8", code=0):
        shell.write({"trace.csv": trace})
        arguments = ("replay", "trace.csv", "--simulate", fleet, *flags)
        return shell(*arguments, code=code) if code or "--timeline" in flags else shell.json(*arguments)

    return replay


def figures(report):
    return [report[name] for name in FIGURES]


def test_gap_before_a_large_job_is_filled_by_every_policy_but_strict_order(replay):
    report = replay(GAP, "--compare")
    assert figures(report) == figures(report["compare"]["easy"]) == [3, 3, 9, 9, 9, round(440 / (16 * 30), 6)]
    assert figures(report["compare"]["fifo"]) == [3, 12.333333, 28, 28, 9, round(440 / (16 * 35), 6)]
    users = [(user, each["jobs"], each["mean_wait"], each["gpu_time"]) for user, each in report["users"].items()]
    assert users == [("bo", 1, 9, 320), ("al", 2, 0, 120)]


def test_job_over_its_limit_is_cut_and_times_stay_in_the_unit_of_the_trace(replay):
    report = replay("submit,duration,gpus,time_limit\n100,9,1,1.5\n100.5,1,1,\n", "--unit", "hours", fleet="1x1")
    assert figures(report) == [2, 0.5, 1, 1, None, 1]
    assert (report["timed_out"], report["makespan"], report["users"]) == (1, 2.5, {})


def test_p95_is_the_wait_that_95_in_100_do_not_exceed(replay):
    report = replay("submit,duration,gpus\n" + "0,1,1\n" * 40, "--policy", "fifo", fleet="1x1")
    assert figures(report) == [40, 19.5, 37, 39, None, 1]


def test_table_has_a_row_for_each_policy_and_user_and_the_timeline_each_job(replay, shell):
    table = replay(GAP, "--policy", "fifo", "--compare", "--timeline", "week.svg").stdout
    rows = {line.split()[0]: line.split()[1:] for line in table.splitlines() if line}
    assert list(rows) == ["POLICY", "fifo", "default", "easy", "USER", "bo", "al"]
    assert (rows["fifo"], rows["al"]) == (["3", "12.3", "28", "28", "9", "78.6%"], ["2", "14", "28", "28", "-", "120"])
    tooltips = [title.text for title in ElementTree.parse(shell.cwd / "week.svg").findall(".//{*}title")]
    assert len(tooltips) == 3
    assert "al: 8 GPUs, waited 28 and ran 5 minutes" in tooltips


def test_largest_fleet_with_a_job_that_takes_no_time_has_no_wait_and_no_use(replay):
    assert figures(replay("submit,duration,gpus\n0,0,1\n", fleet="10000x8")) == [1, 0, 0, 0, None, 0]


@pytest.mark.parametrize(
    ("fleet", "flags", "message"),
    [
        ("1x8", [], "trace.csv, line 3: the job needs 16 GPUs, and the fleet has 8\n  try: --simulate 2x8"),
        ("10001x8", [], "from 1 to 10,000 nodes"),
        ("2x0", [], "nodes without GPUs"),
        ("2x8", ["--timeline", "trace.csv"], "is not named so"),
        ("2x8", ["--timeline", "absent/week.svg"], "there is no folder absent"),
    ],
)
def test_replay_that_cannot_work_is_refused(replay, fleet, flags, message):
    assert message in replay(GAP, *flags, fleet=fleet, code=2).stderr


@pytest.mark.slow
def test_default_policy_halves_the_mean_wait_of_easy_backfill_on_the_philly_week(shell):
    trace = Path(os.environ.get("PHILLY_TRACE", "")).absolute()
    if not trace.is_file():
        pytest.skip("needs PHILLY_TRACE, the path of a week of Microsoft's Philly trace")
    default, easy = (
        shell.json("replay", trace, "--simulate", "140x8", "--policy", name) for name in ("default", "easy")
    )
    assert default["jobs"] == easy["jobs"] == 16_289
    assert 0 < default["mean_wait"] <= easy["mean_wait"] / 2
    assert default["mean_wait_large"] <= easy["mean_wait_large"]
    assert default["max_wait"] <= 2.2 * easy["max_wait"]
