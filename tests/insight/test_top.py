import re
import signal

import click
import psutil

from nodeagent.cli.top import layout
from nodeagent.client.fleet_feed import FleetFeed
from nodeagent.model.overview import UNKNOWN, Holder, NodeRow, Overview
from nodeagent.model.status import GpuState, NodeState
from tests.support.shell import kill
from tests.support.terminal import CTRL_C, Terminal
from tests.support.waiting import until

HOME, OTHER_SCREEN, OWN_SCREEN = "\x1b[H", b"\x1b[?1049h", b"\x1b[?1049l"
END, PAGE_UP = "\x1b[F", "\x1b[5~"


def screen(terminal, pattern):
    """The lines of the next frame that matches."""
    while True:
        frame = click.unstyle(terminal.expect(f"(?s){re.escape(HOME)}(.*?)(?={re.escape(HOME)})")[1]).replace("\r", "")
        if re.search(pattern, frame, re.DOTALL):
            return frame.split("\n")


def test_it_follows_the_fleet_fits_the_window_and_leaves_the_terminal_as_it_was(fleet):
    with Terminal(fleet, "top", rows=24, columns=120) as terminal:
        assert len(screen(terminal, "8 simulated GPUs on 2 nodes: 8 free, 0 allocated")) == 24
        running = fleet.running("--name", "训练" * 12, "--gpus", 3, "sleep", "inf")
        waiting = fleet.submit("--name", "large", "--nodes", 2, "true")
        lines = screen(terminal, f"5 free, 3 allocated.*{running.id} +(训练)+ .* running.*{waiting} +large")
        assert "waiting for 2 whole nodes" in next(line for line in lines if line.startswith(waiting))

        terminal.resize(12, 31)
        lines = screen(terminal, r"\A[^\n]{31}\n")
        assert (len(lines), max(map(layout.columns, lines))) == (12, 31)

        terminal.type(CTRL_C)
        assert (terminal.wait(), terminal.restored) == (130, True)
        assert terminal.output.rindex(OWN_SCREEN) > terminal.output.rindex(HOME.encode())


def test_keys_choose_a_table_and_scroll_it(fleet):
    fleet.running("--nodes", 2, "sleep", "inf")
    array = fleet.submit("--array", 30, "true")
    with fleet.client() as client:
        queue = [job.id for job in client.jobs(array=array)]
    with Terminal(fleet, "top", rows=15) as terminal:
        screen(terminal, rf"sim-1.*{queue[0]} .*and \d+ more\n\[all\]")
        terminal.type("\t\t\t" + END)
        assert screen(terminal, rf"{queue[-1]} .*\[queue\]")[3].split()[0] == queue[20]
        terminal.type(PAGE_UP + "j")
        screen(terminal, rf"REASON\n{queue[11]} ")
        terminal.type("q")
        assert (terminal.wait(), terminal.restored) == (0, True)


def test_suspending_gives_the_terminal_back_until_it_goes_on(fleet):
    with Terminal(fleet, "top") as terminal:
        screen(terminal, "8 free")
        terminal.process.send_signal(signal.SIGTSTP)
        until(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_STOPPED)
        assert terminal.restored
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect(f"(?s){re.escape(OWN_SCREEN.decode())}.*{re.escape(OTHER_SCREEN.decode())}")
        assert not terminal.restored


def test_it_says_when_the_coordinator_is_away_and_carries_on(shell):
    pids = shell.up("--simulate", "1x2")
    with Terminal(shell, "top") as terminal:
        screen(terminal, "2 free")
        kill(pids["coordinator"])
        screen(terminal, "2 free.*waiting for the coordinator")
        shell.up("--simulate", "1x2")
        shell("local", "fault", "sim-0:1", "foreign")
        screen(terminal, r"1 free.*\. +ext .*in use by alice.*q quit")


def test_a_pipe_gets_one_plain_frame(fleet):
    job = fleet.running("--name", "one", "sleep", "inf")
    shown = fleet("top").stdout
    assert re.search(rf"sim-0 .* {job.user} \(one\)\nsim-1 +\. +\. +\. +\. ", shown)
    assert "\x1b" not in shown


def test_first_frame_has_what_was_just_done_though_someone_looked_a_moment_before(fleet):
    with fleet.client() as client:  # In this process, since the command takes longer to start than a frame is kept.
        seen = []
        for change in (client.drain, client.resume):
            change("sim-1")
            seen.append({node.name: node.state for node in FleetFeed(print).overview.nodes}["sim-1"])
    assert seen == ["draining", "ready"]


def test_every_state_has_a_word_and_names_cannot_drive_the_terminal():
    states = (*[GpuState.ALLOCATED] * 3, GpuState.QUARANTINED, GpuState.MISSING)
    readings = {"utilization": (80, 0, *[UNKNOWN] * 3), "memory": (50, 10, *[UNKNOWN] * 3)}
    gpus = {"indexes": (0, 1, 2, 3, 4), "states": states, "holders": ("j", "j", "j", "Xid 79", ""), **readings}
    up = NodeRow("a", NodeState.READY, **gpus, idle=(False, True, False, False, False))
    down = NodeRow("b", NodeState.UNREACHABLE, "silent", **gpus, idle=(False,) * 5)
    overview = Overview(0, (up, down), (Holder("j", "x\x1b]0;title\x07", "ana", "running", 6),))
    lines = [" ".join(layout.plain(line).split()) for line in layout.everything(overview)]
    assert lines[0] == "10 GPUs on 2 nodes: 0 free, 3 allocated (1 idle), 7 unavailable; 1 running, 0 queued"
    assert lines[3] == r"a 80% idle held out lost 30% ana (x\x1b]0;title\x07), Xid 79"
    assert lines[4].startswith("b ? ? ? ? ? 30% unreachable: silent")
    assert lines[7] == r"j x\x1b]0;title\x07 ana 6 40% 30% 1 - running"


def test_gpus_of_a_drained_node_are_not_free(fleet):
    fleet("drain", "sim-1")
    try:
        shown = fleet("top").stdout
    finally:
        fleet("resume", "sim-1")
    assert "4 free, 0 allocated, 4 unavailable" in shown
    assert re.search(r"\nsim-1( +out){4} .*draining", shown)
