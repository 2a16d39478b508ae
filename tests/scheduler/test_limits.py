import pytest

from nodeagent import RefusedError
from nodeagent.config import load_config
from nodeagent.model.limits import Limits
from nodeagent.scheduler.limits import within_limits
from tests.scheduler.harness import DAY, HOUR, Cluster, group, host, spec


def allowed(limits, flags=None, **options):
    return within_limits(spec(group("main", **flags or {}), **options), "ann", limits, Cluster(host("a")).floor)


def policy(tmp_path, text):
    (path := tmp_path / "config.toml").write_text(text)
    return load_config(path).coordinator.limits


def test_user_at_the_quota_waits_and_holds_up_nobody_else():
    cluster = Cluster(host("a"), gpu_quota=2, users={"bob": Limits(gpu_quota=6)})
    assert [cluster.submit(f"ann{number}", user="ann") for number in range(3)] == [True, True, False]
    assert cluster.submit("bob", gpus=6, user="bob")
    cluster.end("ann0")
    assert cluster.queued == set()


def test_quota_does_not_hold_up_a_job_without_gpus():
    cluster = Cluster(host("a"), gpu_quota=1)
    assert [cluster.submit(f"job{number}", gpus=gpus) for number, gpus in enumerate([1, 1, 0])] == [True, False, True]


def test_users_small_jobs_do_not_starve_their_large_one_of_quota():
    cluster = Cluster(host("a"), gpu_quota=4)
    for job, gpus in [("first", 1), ("large", 4), ("later", 1)]:
        cluster.submit(job, gpus=gpus)
    cluster.drain()
    assert cluster.started == ["first", "large", "later"]


def test_job_that_was_queued_before_its_quota_was_lowered_holds_up_no_other():
    cluster = Cluster(host("a"), gpu_quota=4)
    cluster.submit("large", gpus=8, user="ann")
    assert cluster.forecast(user="ann")[0] == "it would start at once"
    assert cluster.submit("later", user="ann")
    assert "more than ann's whole quota of 4" in cluster.why("large").reason.text


def test_array_runs_so_many_at_once_and_holds_up_nobody_else():
    cluster = Cluster(host("a"))
    assert [cluster.submit(f"s_{number}", array="s", max_running=2) for number in range(4)] == [True] * 2 + [False] * 2
    assert cluster.submit("other")
    cluster.end("s_1")
    assert cluster.queued == {"s_3"}


@pytest.mark.parametrize(
    ("limits", "asked", "given"),
    [
        (Limits(), None, None),
        (Limits(default_time=HOUR), None, HOUR),
        (Limits(default_time=HOUR), DAY, DAY),
        (Limits(max_time=DAY), None, DAY),
        (Limits(max_time=DAY), DAY, DAY),
        (Limits(default_time=DAY, max_time=HOUR), None, HOUR),
    ],
)
def test_job_without_a_time_limit_gets_the_default_or_else_the_longest(limits, asked, given):
    assert allowed(limits, time_limit=asked).time_limit == given


@pytest.mark.parametrize(
    ("limits", "options", "message"),
    [
        (Limits(max_priority=2), {"priority": 3}, "highest priority that ann may give is 2, not 3"),
        (Limits(max_priority=0), {"priority": 1}, "is 0, not 1"),
        (Limits(max_time=HOUR), {"time_limit": 2 * HOUR}, "longest time limit that ann may give is 1h, not 2h"),
        (Limits(gpu_quota=4), {"flags": {"nodes": 1}}, "needs 8 GPUs, and ann's quota is 4"),
        (Limits(gpu_quota=0), {}, "needs 1 GPU, and ann's quota is 0"),
    ],
)
def test_job_over_a_limit_is_refused(limits, options, message):
    with pytest.raises(RefusedError, match=message):
        allowed(limits, **options)


def test_job_just_at_the_limits_is_allowed():
    assert allowed(Limits(gpu_quota=4, max_priority=2), {"gpus": 4}, priority=2).priority == 2


def test_users_own_table_changes_only_what_it_names(tmp_path):
    text = '[coordinator.limits]\ngpu_quota = 8\nmax_time = "1d"\n[coordinator.limits."Ann.Lee"]\ngpu_quota = 32\n'
    limits = policy(tmp_path, text + 'max_priority = 5\ndefault_time = "1h"\n').limits
    assert limits("bob") == Limits(gpu_quota=8, max_time=DAY)
    assert limits("Ann.Lee") == Limits(gpu_quota=32, max_priority=5, default_time=HOUR, max_time=DAY)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[coordinator.limits]\ngpu_quota = -1", r"gpu_quota under \[coordinator.limits\]"),
        ("[coordinator.limits]\ngpu_qouta = 1", "gpu_qouta"),
        ("[coordinator.limits.ann]\nmax_time = 'soon'", r"max_time under \[coordinator.limits.ann\]"),
        ("[coordinator.limits.ann]\ndefault_time = '0s'", "default_time"),
        ("[coordinator]\nlimits = 3", "limits"),
    ],
)
def test_bad_limit_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(RefusedError, match=message):
        policy(tmp_path, text)
