"""The web page on a fleet of 1,000 nodes, and on a log of 1 GiB.

Each time runs from the start of a navigation in headless Chromium, with nothing cached, until a frame has been painted
with the thing in it. The way is the usual one: through `nodeagent web`, and on to the coordinator over TLS.
"""

import os
import random
import sys
import time
from collections.abc import Iterator

import psutil
from playwright.sync_api import Browser

from benchmarks.crowd import crowd
from benchmarks.harness import Bench, Missing, Row, under
from benchmarks.harness.fleet import Fleet, secure_fleet
from tests.web.browser import CHROMIUM, Web, chromium

NODES, LOG_BYTES = 1000, 1 << 30
WRITER = f"""
import sys, time
block = b"".join(b"step %9d | loss 2.3026 | lr 3.0e-04 | 41,230 tokens/s ....\\n" % n for n in range(1 << 14))
for _ in range(-(-{LOG_BYTES} // len(block))):
    sys.stdout.buffer.write(block)
print("the last line", flush=True)
open(sys.argv[1], "w").close()
time.sleep(9999)
"""
# Seconds since the navigation began, once a frame has been drawn after the condition came true.
PAINTED = """async () => {
    const frame = () => new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
    while (!(%s)) await frame();
    await frame();
    return performance.now() / 1000;
}"""
FILTER = """async () => {
    const box = document.querySelector("input[type=search]"), start = performance.now();
    box.value = "crowd-999";
    box.dispatchEvent(new Event("input"));
    return await (%s)() - start / 1000;
}"""


class Visitor:
    def __init__(self, browser: Browser, fleet: Fleet) -> None:
        self._web = Web(fleet.daemons.shell, {"NODEAGENT_HOME": os.environ["NODEAGENT_HOME"]})
        self.page = browser.new_page(viewport={"width": 1440, "height": 900})
        self._web.sign_in(self.page)
        self.page.wait_for_selector(".gpu")

    def load(self, view: str, condition: str) -> float:
        self.page.goto(self._web.url + "icon.svg")  # Or only the view would change, with no load.
        self.page.context.new_cdp_session(self.page).send("Network.clearBrowserCache")
        time.sleep(3)  # Or the coordinator might still have the overview from the last round.
        self.page.goto(f"{self._web.url}#/{view}", wait_until="commit")
        return self.until(condition)

    def until(self, condition: str) -> float:
        return self.page.evaluate(PAINTED % condition)


def run(bench: Bench) -> Iterator[Row]:
    if CHROMIUM is None:
        raise Missing("chromium")
    with secure_fleet(bench.folder, nodes=1, gpus=8) as fleet, chromium() as browser:
        visitor = Visitor(browser, fleet)
        yield from long_log(bench, fleet, visitor)
        with crowd(fleet.daemons, NODES):
            yield from large_fleet(bench, fleet, visitor)
            for job in [fleet.client.cancel(job) for job in reversed(fleet.client.jobs())]:
                fleet.client.wait(job)


def long_log(bench: Bench, fleet: Fleet, visitor: Visitor) -> Iterator[Row]:
    written = bench.folder / "written"
    job = fleet.client.submit(
        [sys.executable, "-c", WRITER, str(written)], cwd=fleet.project, interpreter=sys.executable
    )
    while not written.exists():
        assert not fleet.client.status(job).state.ended
        time.sleep(0.5)

    def bytes_read() -> int:
        """By the node's agent and all its children, those that have been reaped included."""
        agent = psutil.Process(fleet.agents[0])
        return sum(each.io_counters().read_chars for each in (agent, *agent.children(recursive=True)))

    def show_end() -> tuple[float, float]:
        before = bytes_read()
        seconds = visitor.load(f"jobs/{job.id}", "document.querySelector('.log')?.textContent.endsWith('last line')")
        return seconds, (bytes_read() - before) / 2**20

    seconds, mebibytes = zip(*bench.turns({"page": show_end}, rounds=9)["page"], strict=True)
    yield Row("the end of a 1 GiB log is on the screen", {"page": seconds}, under(1))
    yield Row("read on its node meanwhile", {"page": mebibytes}, under(16), "MiB")
    fleet.client.wait(fleet.client.cancel(job))


def large_fleet(bench: Bench, fleet: Fleet, visitor: Visitor) -> Iterator[Row]:
    def submit(nodes: int, name: str) -> str:
        flags = {"env": {"CROWD_LOAD": str(random.choice([0, 40, 80, 95]))}, "exclude_node": "sim-0", "name": name}
        return fleet.client.submit(
            ["sleep", "inf"], nodes=nodes, cwd=fleet.project, interpreter=sys.executable, **flags
        ).id

    largest = submit(256, "largest")
    for number in range(180):
        submit(4, f"running-{number}")
    for number in range(200):
        submit(64, f"queued-{number}")
    while any(job.state == "preparing" for job in fleet.client.jobs()):
        time.sleep(1)

    def fleet_view() -> tuple[float, float, float]:
        usable = visitor.load("", "document.querySelector('.gpu[href]') && document.querySelector('.figure')")
        whole = visitor.until(f"document.querySelectorAll('.node').length > {NODES}")
        return (
            usable,
            whole,
            visitor.page.evaluate(FILTER % (PAINTED % "document.querySelectorAll('.node').length == 1")),
        )

    usable, whole, filtered = zip(*bench.turns({"page": fleet_view}, rounds=9)["page"], strict=True)
    yield Row("1,000 nodes: the totals, the queue and the top of the grid", {"page": usable}, under(1))
    yield Row("1,000 nodes: all 8,000 GPUs are in the grid", {"page": whole})
    yield Row("1,000 nodes: a filter takes effect", {"page": filtered}, under(1))
    views = {
        "the list of jobs": ("jobs", "td"),
        "the timeline": ("timeline", ".span"),
        "a job of 2,048 ranks": (f"jobs/{largest}", ".rank"),
    }
    for label, (view, selector) in views.items():
        sides = {"page": lambda view=view, it=selector: visitor.load(view, f"document.querySelector('{it}')")}
        yield Row(f"1,000 nodes: {label}", bench.turns(sides, rounds=5), under(1))
