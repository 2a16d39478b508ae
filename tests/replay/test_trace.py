import pytest

from nodeagent.errors import RefusedError
from nodeagent.replay import sheet
from nodeagent.replay.trace import Fleet, read_trace
from nodeagent.scheduler.replay import TraceJob

CLEAN = "submit,duration,gpus,time_limit,user\n0,1.5,8,1200,zoë\n2,30,1,,bo\n"
JOBS = (TraceJob(0, 90, 8, 72_000, "zoë"), TraceJob(120, 1800, 1, None, "bo"))
HEADER = "submit,duration,gpus\n"


@pytest.fixture
def read(tmp_path):
    def read(content, unit="minutes"):
        path = tmp_path / "trace.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, unit)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", " , ").replace("time_limit", "Time Limit").replace("gpus", "GPUs"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5").replace("1200", "1.200"),
        CLEAN.replace("1200", '"1,200"').replace(",8,", ",8.0,").replace(",,", ",UNLIMITED,"),
        CLEAN.replace("1.5", '"1,5"').replace("1200", "1\u00a0200"),
        "Week 12, all GPUs\n\n" + CLEAN.replace("\n", ",,\n\n,,,,\n") + "# the end\n",
        CLEAN.replace("zoë\n", "zoë\nsubmit,duration,gpus,time_limit,user\n"),
        'note,user,gpus,duration,submit,time_limit\n"a,\nb",bo,1,30,1002\n#7,zoë,8,15e-1,1000,1200',
    ],
)
def test_trace_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content).jobs == JOBS


@pytest.mark.parametrize(("unit", "seconds"), [("seconds", 1.234), ("minutes", 74.04), ("hours", 4442.4)])
def test_times_are_in_the_unit_given(read, unit, seconds):
    assert read(HEADER + "5,1.234,1", unit).jobs == (TraceJob(0, seconds, 1),)


def test_spellings_of_a_name_are_one_user(read):
    trace = read("submit,duration,gpus,user\n0,1,1,Zoë\n1,1,1,ZOE\u0308\n2,1,1,zoe\n")
    assert [job.user for job in trace.jobs] == ["Zoë", "Zoë", "zoe"]


def test_jobs_of_one_moment_keep_their_order_and_those_without_gpus_are_counted_out(read):
    trace = read(HEADER + "9,1,3\n9,1,2\n0,1,0\n4,1,1\n")
    assert ([job.gpus for job in trace.jobs], trace.lines, trace.without_gpus) == ([1, 3, 2], (5, 2, 3), 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no header"),
        ("0,1,1\n", "has no header"),
        (b"PK\3\4\0\0", "is not a text file"),
        ("title\nsubmit,length,gpus\n", "line 2: the header has no column named duration"),
        ("submit,duration,gpus,GPUS\n", "line 1: two columns are named gpus"),
        (HEADER, "has no job"),
        (HEADER + "\n0,soon,1", "line 3, column 2 (duration): 'soon' is not a number"),
        (HEADER + "0,nan,1", "'nan' is not a number"),
        (HEADER + "0,1e999,1", "is not between 0 and"),
        (HEADER + "-1,1,1", "line 2, column 1 (submit): '-1' is not between 0 and"),
        (HEADER + "0,1", "column 3 (gpus): an empty cell is not a number"),
        (HEADER + "0,1,0.5", "'0.5' is not a whole number"),
        (HEADER + "0,1,5,1", "line 2: there are 4 cells, and the header has 3"),
        (HEADER + '0,"1,500",1', "'1,500' may be 1.5 or 1500"),
        ("submit;duration;gpus\n0;1.500;1", "'1.500' may be 1.5 or 1500"),
        ("submit;duration;gpus\n0,5;2.5;1", "'2.5' does not go with the other numbers"),
        ('submit,duration,gpus,user\n0,1,1,"al\n0,1,1,bo\n', "line 2: unexpected end of data"),
        ("submit,duration,gpus,time_limit\n0,1,1,0", "column 4 (time_limit): '0' leaves the job no time"),
    ],
)
def test_bad_trace_is_refused_with_the_place_and_the_cause(read, content, message):
    with pytest.raises(RefusedError, match=r"trace\.csv") as refusal:
        read(content)
    assert message in refusal.value.message


def test_trace_over_a_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 2)
    monkeypatch.setattr(sheet, "MAX_MIB", 1)
    assert len(read(HEADER + "0,1,1\n" * 2).jobs) == 2
    with pytest.raises(RefusedError, match="limit of 2 rows"):
        read(HEADER + "0,1,1\n" * 3)
    with pytest.raises(RefusedError, match="limit of 1 MiB"):
        read(HEADER + "\n" * 2**20)


def test_largest_job_that_the_fleet_cannot_hold_is_named_with_a_size_that_would(read):
    trace = read(HEADER + "5,1,17\n0,1,20\n0,1,16\n")
    with pytest.raises(RefusedError, match="line 3: the job needs 20 GPUs, and the fleet has 16; 1 other") as refusal:
        trace.check_fits(Fleet(2, 8))
    assert refusal.value.hint == "--simulate 3x8"
    trace.check_fits(Fleet(3, 8))
