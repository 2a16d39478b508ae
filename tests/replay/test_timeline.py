import random
from xml.etree import ElementTree

from nodeagent.replay.timeline import draw
from nodeagent.replay.trace import Fleet
from nodeagent.scheduler.replay import Run, TraceJob


def drawn(runs, fleet):
    return ElementTree.fromstring(draw(runs, fleet, "seconds", "a & b"))


def test_job_is_drawn_on_its_gpus_for_its_time_and_queues_until_then():
    first = Run(TraceJob(0, 30, 4), 0, 30, ((0, 0), (0, 1), (1, 0), (1, 1)))
    second = Run(TraceJob(10, 90, 2), 30, 120, ((0, 0), (1, 1)))
    picture = drawn([first, second], Fleet(2, 2))
    boxes = [
        [tuple(float(box.get(name)) for name in ("x", "y", "width", "height")) for box in job.findall("{*}rect")]
        for job in picture.findall("{*}g")
    ]
    assert boxes == [[(80, 84, 300, 120)], [(380, 84, 900, 30), (380, 174, 900, 30)]]
    assert picture.findall("{*}g/{*}title")[1].text == "2 GPUs, waited 20 and ran 90 seconds"
    assert "H180V238.0h1V238.0H380V348.0" in picture.find("{*}path[@id='queue']").get("d")


def test_users_names_stay_text():
    picture = drawn([Run(TraceJob(0, 1, 1, user='<a>"&\x1b'), 0, 1, ((0, 0),))], Fleet(1, 1))
    assert picture.find(".//{*}a") is None
    assert '<a>"&\ufffd' in [text.text for text in picture.findall("{*}text")]


def test_picture_of_16000_jobs_stays_small_and_names_the_largest_users():
    chance, runs = random.Random(0), []
    for row in range(1000):
        for turn in range(16):
            job = TraceJob(turn * 90, 100, 1, user=f"user-{chance.randrange(40) if row % 2 else 0}")
            runs.append(Run(job, turn * 100, turn * 100 + 100, (divmod(row, 8),)))
    picture = draw(runs, Fleet(125, 8), "seconds", "week")
    assert 50_000 < len(picture) < 300_000
    assert {"user-0", "others"} < {text.text for text in ElementTree.fromstring(picture).findall("{*}text")}
