"""Each page's shell and Python, run in order."""

import re
import time
from contextlib import closing

import pytest

from tests.manual.pages import PAGES, SHELL, blocks
from tests.manual.reader import Reader
from tests.manual.scenes import FILES, NOT_RUN, SCENES, Scene
from tests.support.shell import Shell

pytestmark = pytest.mark.slow


def to_run(page):
    passed_over = tuple(start for listed, start in NOT_RUN if listed == page)
    return [
        each for each in blocks(page) if each.language in (*SHELL, "python") and not each.text.startswith(passed_over)
    ]


@pytest.fixture(scope="module")
def large_fleet(closed_world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    shell = Shell(folder / "home", folder)
    shell.up("--simulate", "4x8")
    yield shell
    shell("local", "down")


@pytest.fixture
def scene(page):
    return SCENES.get(page, Scene())


@pytest.fixture
def desk(scene, request, tmp_path):
    """A shell in a small project."""
    if scene.own_fleet:
        yield request.getfixturevalue("shell")
        return
    shell = Shell(request.getfixturevalue("large_fleet").home, tmp_path / "project")
    yield shell
    with shell.client() as client:
        for job in [client.cancel(job) for job in reversed(client.jobs())]:
            client.wait(job)


@pytest.mark.parametrize("page", [page for page in PAGES if to_run(page)])
def test_page_can_be_followed(page, scene, desk):
    desk.write(FILES | scene.files)
    began = time.time()

    def filled_in(text):
        for pattern, replacement in scene.changes.items():
            text = re.sub(pattern, replacement, text)
        return text

    shell = "".join(filled_in(each.typed) for each in to_run(page) if each.language in SHELL)
    python = "".join(filled_in(each.typed) for each in to_run(page) if each.language == "python")
    desk.write({"page.py": python})
    with closing(Reader(desk)) as reader:
        shown = reader.follow(f"{scene.before}\n{shell}" + scene.runs_python * bool(python))

    for output in (each.text for each in blocks(page) if scene.shows_output and not each.language):
        assert output in shown
    if not scene.own_fleet:
        with desk.client() as client:
            for job in client.jobs(all=True):
                if job.submitted_at > began and not job.time_limit:
                    assert (ended := client.wait(job)).state == "succeeded", ended.reason
