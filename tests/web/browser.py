"""The system's Chromium, and a fleet's page in it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        yield browser


class Web:
    """A running `nodeagent web`."""

    def __init__(self, shell, env):
        self.process = shell.start("web", "--no-open", env=env)
        self.address = self._next_address()
        assert self.address, self.process.stderr.read()
        self.url = self.address.partition("#")[0]

    def sign_in(self, page):
        page.goto(self.address)
        self.address = self._next_address()

    def _next_address(self):
        return self.process.stdout.readline().strip()
