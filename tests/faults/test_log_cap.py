"""A log keeps its start and its end within the node's `max_log_size`."""

import re
import subprocess

import pytest

from tests.support.shell import Shell, finish

CAP = 1 << 20
NOTICE = re.compile(rb"\n\[nodeagent: log truncated: (\d+) bytes were dropped here, [^\n]*max_log_size\]\n")


def seq(start, count):
    """A command that prints numbered lines of eight bytes."""
    return ["seq", str(1_000_000 + start), str(1_000_000 + start + count - 1)]


def numbers(count):
    return subprocess.check_output(seq(0, count))


@pytest.fixture(scope="module")
def capped(closed_world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    shell = Shell(folder / "home", folder / "project")
    shell.configure('[agent]\nmax_log_size = "1MiB"\n')
    shell.up("--simulate", "1x1")
    yield shell
    shell.close()
    shell("local", "down")


def test_20_mb_under_a_1_mb_cap_keeps_start_and_end_and_says_what_is_missing(capped):
    whole = numbers(2_500_000)
    job = capped.submit(*seq(0, 2_500_000))
    capped("wait", job)
    start, dropped, end = NOTICE.split(capped("logs", job, "--rank", 0, text=False).stdout)
    assert whole.startswith(start)
    assert whole.endswith(end)
    assert len(start) + int(dropped) + len(end) == len(whole)
    assert len(start) == CAP // 4
    assert len(end) >= CAP // 2
    newest = max(capped.home.glob("**/work/*/logs"), key=lambda folder: folder.stat().st_mtime)
    assert sum(part.stat().st_size for part in newest.iterdir()) == len(start) + len(end) <= CAP

    with capped.client() as client:
        for chunk in client.logs(job):  # A follower resumes from the end of a chunk.
            assert whole[: chunk.offset + len(chunk.data)].endswith(NOTICE.sub(b"", chunk.data))


def test_output_as_large_as_the_cap_is_whole(capped):
    job = capped.submit(*seq(0, CAP // 8))
    capped("wait", job)
    assert capped("logs", job, "--rank", 0, text=False).stdout == numbers(CAP // 8)


def test_follower_that_keeps_up_loses_nothing(capped, tmp_path):
    lines, bursts = 50_000, 8
    script = "; ".join(
        f"{' '.join(seq(number * lines, lines))}; until [ -e {tmp_path}/{number} ]; do sleep 0.02; done"
        for number in range(bursts)
    )
    run, seen = capped.start("run", "--shell", script, text=False), b""
    for number in range(bursts):
        seen += run.stdout.read(8 * lines)
        (tmp_path / str(number)).touch()
    assert seen + finish(run).stdout == numbers(lines * bursts)
