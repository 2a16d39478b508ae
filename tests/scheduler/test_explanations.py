from tests.scheduler.harness import HOUR, Cluster, busy, host


def says(cluster, job, code, *phrases):
    reason = cluster.why(job).reason
    assert reason.code == code, reason
    assert [phrase for phrase in phrases if phrase not in reason.text] == [], reason


def test_waiting_job_is_told_its_place_what_it_needs_and_what_is_free():
    cluster = busy(a=6, b=5)
    cluster.submit("big", gpus=4)
    cluster.submit("bigger", nodes=2)
    free = "5 of 16 GPUs free, at most 3 on one node"
    says(cluster, "big", "no_gpus", f"waiting for 1 bundle with 4 GPUs; {free}", "b reserved for it, behind on-b")
    says(cluster, "bigger", "behind", "2 whole nodes", free, "place 2 of 2")


def test_job_behind_a_reservation_is_told_whose_and_how_to_get_past():
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=4, time_limit=HOUR, grace=30)
    cluster.submit("big", gpus=8)
    cluster.submit("small")
    says(cluster, "small", "reserved", "4 of 8 GPUs free", "reserved for job big", "--time", "--preemptible")
    assert (cluster.why("big").latest_start, cluster.why("small").latest_start) == (cluster.now + HOUR + 30, None)


def test_without_limits_no_start_is_promised_and_no_time_limit_suggested():
    cluster = busy(a=4)
    cluster.submit("big", gpus=8)
    cluster.submit("small")
    assert cluster.why("big").latest_start is None
    assert "--time" not in cluster.why("small").reason.text


def test_job_whose_grace_keeps_it_out_is_not_told_to_do_what_it_has_done():
    cluster = Cluster(host("a"))
    cluster.submit("first", gpus=4, time_limit=HOUR)
    cluster.submit("big", gpus=8)
    cluster.submit("slow", time_limit=50 * 60, preemptible=True, grace=20 * 60)
    says(cluster, "slow", "reserved", "with its grace of 20m", "--preemptible with a shorter --grace")
    cluster.advance(45 * 60)
    assert "--time" not in cluster.why("slow").reason.text


def test_quota_is_named():
    cluster = Cluster(host("a"), gpu_quota=4)
    for job, gpus in [("first", 3), ("second", 2), ("third", 1)]:
        cluster.submit(job, gpus=gpus, user="ann")
    says(cluster, "second", "quota", "ann holds 3 GPUs of a quota of 4")
    says(cluster, "third", "quota", "kept for their earlier jobs")


def test_arrays_limit_is_named():
    cluster = Cluster(host("a"))
    for job in ("s_0", "s_1"):
        cluster.submit(job, array="s", max_running=1)
    says(cluster, "s_1", "array_limit", "at most 1 at once")


def test_foreign_process_is_named_with_its_gpu():
    cluster = Cluster(host("a", out={"a/3": "taken (used by bob's process 4242)"}))
    cluster.submit("whole", gpus=8)
    cluster.submit("first", gpus=4)
    cluster.submit("half", gpus=4)
    says(cluster, "whole", "nodes_not_ready", "GPU a:3 is taken (used by bob's process 4242)")
    says(cluster, "half", "no_gpus", "3 of 8 GPUs free", "GPU a:3 is taken (used by bob's process 4242)")


def test_node_that_takes_no_work_is_named_with_why():
    cluster = busy(a=0, b=0)
    cluster.disconnect("b")
    cluster.submit("job", nodes=2)
    says(cluster, "job", "nodes_not_ready", "(1 of 2)", "on b, its agent is not connected")


def test_lack_of_cpus_is_not_blamed_on_gpus():
    cluster = busy(a=0)
    cluster.submit("hog", cpus=60)
    cluster.submit("job", cpus=8)
    says(cluster, "job", "no_cpus_or_memory")


def test_job_without_gpus_is_not_told_that_it_waits_for_some():
    cluster = busy(a=0)
    cluster.submit("victim", gpus=8, preemptible=True, grace=30)
    cluster.submit("urgent", priority=1)
    cluster.submit("job", gpus=0, cpus=8)
    says(cluster, "job", "no_cpus_or_memory")


def test_job_that_preempts_is_told_whom_and_until_when():
    cluster = busy(a=0)
    cluster.submit("victim", gpus=8, preemptible=True, grace=30)
    cluster.submit("urgent", priority=1)
    says(cluster, "urgent", "preempting", "victim")
    assert cluster.why("urgent").latest_start == cluster.now + 30


def test_job_that_preempts_is_not_placed_behind_a_lower_priority():
    cluster = busy(a=0)
    cluster.submit("victim", gpus=8, preemptible=True, grace=30)
    cluster.submit("urgent", priority=1)
    cluster.submit("big", gpus=7)
    cluster.submit("short", time_limit=HOUR)
    assert [cluster.why(job).position for job in ("urgent", "big", "short")] == [1, 2, 3]


def test_forecast_shows_where_the_job_then_goes():
    cluster = busy(a=0, b=5)
    text, bundles = cluster.forecast(workers=2)
    cluster.submit("job", workers=2)
    assert (text, bundles) == ("it would start at once", cluster.running["job"].bundles)


def test_forecast_names_the_victims_and_preempts_nobody():
    cluster = busy(a=4)
    cluster.submit("victim", gpus=4, preemptible=True)
    assert cluster.forecast(priority=1)[0] == "it would start after preempting victim"
    cluster.settle()
    assert (cluster.preempted, cluster.queued) == ([], set())


def test_forecast_minds_the_reservation():
    cluster = busy(a=4)
    cluster.submit("big", gpus=8)
    text, bundles = cluster.forecast()
    assert ("reserved for job big" in text, "place 2 of 2" in text, bundles) == (True, True, ())
    assert cluster.forecast(priority=1)[0] == cluster.forecast(preemptible=True)[0] == "it would start at once"


def test_forecast_minds_quota_that_is_kept_for_an_earlier_job():
    cluster = Cluster(host("a"), gpu_quota=4)
    cluster.submit("first", gpus=3)
    cluster.submit("second", gpus=2)
    text, bundles = cluster.forecast()
    assert not cluster.submit("third")
    assert ("quota" in text, bundles) == (True, ())
