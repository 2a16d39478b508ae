import csv
import io
from datetime import datetime

import pytest

from nodeagent import RefusedError
from nodeagent.client.periods import bounds
from tests.support.shell import kill
from tests.support.waiting import until


def gpu_hours(status):
    return status.gpu_count * (status.ended_at - status.started_at) / 3600


def test_hours_are_added_up_by_user_and_outlive_the_coordinator(secure):
    secure.join("a")
    shell, ana, bo = secure.shell, secure.variables("member", "ana"), secure.variables("member", "bo")
    jobs = [shell.submit("--gpus", gpus, "sleep", 0.2, env=user) for gpus, user in [(2, ana), (1, ana), (1, bo)]]
    ended = [secure.admin.wait(job) for job in jobs]
    kill(secure.coordinator.pid)
    secure.start_coordinator()

    rows = shell.json("usage", env=secure.variables("member", "cy"))
    assert [(row["user"], row["jobs"], row["busy_hours"]) for row in rows] == [("ana", 2, 0), ("bo", 1, 0)]
    expected = [gpu_hours(ended[0]) + gpu_hours(ended[1]), gpu_hours(ended[2])]
    assert [row["allocated_hours"] for row in rows] == pytest.approx(expected, rel=1e-3)

    admin = secure.variables("admin", "dee")
    [row] = csv.DictReader(io.StringIO(shell("usage", "--csv", "--user", "bo", env=admin).stdout))
    assert (row["user"], float(row["allocated_hours"])) == ("bo", pytest.approx(expected[1], abs=1e-6))
    assert [line.split()[1] for line in shell("usage", env=admin).stdout.splitlines()] == ["USER", "ana", "bo"]
    assert shell.json("usage", "--until", "1d", env=admin) == []


@pytest.mark.slow
def test_busy_hours_count_only_the_gpus_at_work(shell, nvml):
    nvml.set(gpus=3, values={0: {"percent": 100}, 1: {"percent": 0}, 2: {"percent": 100}})
    shell.env |= nvml.env
    shell.up()
    shell.running("--gpus", 2, "sleep", "inf")
    with shell.client() as client:
        [row] = until(lambda: [row for row in client.usage() if row.busy_hours])
    assert 0 < row.busy_hours <= row.allocated_hours / 2


@pytest.mark.parametrize("name", ["=cmd", "+1", "-1", "@sum"])
def test_no_user_has_a_name_that_a_spreadsheet_would_take_for_a_formula(fleet, name):
    with fleet.client() as client, pytest.raises(RefusedError, match="cannot name a user"):
        client.create_token("member", user=name)


@pytest.mark.parametrize(
    ("by", "cuts"),
    [
        (None, []),
        ("month", ["2026-02-01"]),
        ("week", ["2026-02-02"]),
        ("day", ["2026-01-31", "2026-02-01", "2026-02-02"]),
    ],
)
def test_periods_follow_the_calendar(by, cuts):
    moments = ["2026-01-30 15:00", *cuts, "2026-02-03"]
    assert bounds(" 2026-01-30 15:00", "2026-02-03", by) == [datetime.fromisoformat(m).timestamp() for m in moments]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"since": "yesterday"}, "--since must be a date such as"),
        ({"until": "9999-01-01"}, "--until must be a date such as"),
        ({"since": "1d", "until": "2d"}, "must come before --until"),
        ({"by": "year"}, "--by must be one of day, week, month"),
        ({"since": "1980-01-01", "by": "day"}, "1 to 4000 periods"),
    ],
)
def test_bad_periods_are_refused(fleet, given, complaint):
    with fleet.client() as client, pytest.raises(RefusedError, match=complaint):
        client.usage(**given)
