import sys

import pytest
from playwright.sync_api import expect

from benchmarks.crowd import crowd
from nodeagent import Client
from nodeagent.client.locating import verified
from tests.support.secure import SecureFleet
from tests.web.browser import CHROMIUM, Web, chromium

expect.set_options(timeout=30_000)

IMPATIENT = """
from nodeagent.coordinator import readings
from nodeagent.coordinator.web import routes
from nodeagent.cli.main import main
readings.IDLE_AFTER = routes.PULSE = 1.0
main()
"""


class Site(SecureFleet):
    """The node `real` runs what it is given, on 4 GPUs. `crowd-0` and `crowd-1`, with 8 each, only report a load."""

    def __init__(self, folder):
        super().__init__(folder)
        self.join("real", simulate="1x4")
        self.logins = {user: self.variables("member", user) for user in ("ada", "eve")}
        self.webs = {user: Web(self.shell, login) for user, login in self.logins.items()}

    def start_coordinator(self):
        """It calls a GPU idle after a second, and not after a minute. Its feeds pulse as often."""
        usual, self.shell.program = self.shell.program, [sys.executable, "-c", IMPATIENT]
        super().start_coordinator()
        self.shell.program = usual

    def submit(self, *command, user="ada", **flags):
        target = verified(*self.logins[user].values())
        with Client(_locate=lambda: target) as client:
            return client.submit(command, cwd=self.shell.cwd, **{"interpreter": sys.executable, **flags})

    def run(self, program, **flags):
        return self.submit("python", "-c", program, on_node="real", **flags)

    def hold(self, load, **flags):
        return self.submit("sleep", "inf", exclude_node="real", env={"CROWD_LOAD": str(load)}, **flags)


@pytest.fixture(scope="module")
def shared_site(closed_world, tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    with crowd(site, 2, load_interval=0.3):
        yield site
        site.close()


@pytest.fixture
def site(shared_site):
    yield shared_site
    for job in [shared_site.admin.cancel(job) for job in reversed(shared_site.admin.jobs())]:
        shared_site.admin.wait(job, timeout=60)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(site, browser):
    """Opens a view, signed in. No test may cause a script's error, a breach of the policy, or a call elsewhere."""
    contexts, troubles = [], []

    def visit(view="", user="ada", **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("console", lambda message: "Content Security" in message.text and troubles.append(message.text))
        page.on("request", lambda request: "://127.0.0.1:" in request.url or troubles.append(request.url))
        if user:
            site.webs[user].sign_in(page)
            expect(page.locator("#user")).to_have_text(user)
            page.goto(f"{site.webs[user].url}#/{view}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert troubles == []
