"""`nodeagent web` and the page's routes, with no browser, on a local fleet."""

import json
import os
import re
import signal
import stat
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.shell import Shell, alive, finish
from tests.support.waiting import until


@pytest.fixture(scope="module")
def web(shared_fleet, tmp_path_factory):
    """Signed in. Its browser is a script that writes down its arguments."""
    folder = tmp_path_factory.mktemp("web")
    (browser := folder / "browser").write_text(f'#!/bin/sh\necho "$@" > {folder}/a; mv {folder}/a {folder}/opened\n')
    browser.chmod(0o755)
    process = Shell(shared_fleet.home, folder).start("web", env={"BROWSER": str(browser)})
    url, _, code = process.stdout.readline().strip().partition("#code=")
    until((folder / "opened").exists)
    key = json.loads(ask(url + "session", code.encode())[1])["key"]
    opened = (folder / "opened").read_text().strip()
    yield SimpleNamespace(url=url, code=code, key={"X-Nodeagent": key}, opened=opened)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process).stderr
    assert not Path(urlsplit(opened).path).exists()


def ask(url, body=None, headers=None):
    try:
        response = urllib.request.urlopen(urllib.request.Request(url, body, headers or {}))
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def log_of(web, job, query):
    _, text = ask(f"{web.url}api/jobs/{job}/logs?{query}", headers=web.key)
    *chunks, end = map(json.loads, text.splitlines())
    return "".join(chunk["text"] for chunk in chunks), end


def test_browser_is_given_a_private_file_and_no_secret(web):
    door = Path(urlsplit(web.opened).path)
    assert web.code not in web.opened
    assert f"{web.url}#code={web.code}" in door.read_text()
    assert stat.S_IMODE(door.parent.stat().st_mode) == 0o700


def test_data_needs_the_key_and_a_code_is_good_once(web):
    assert ask(web.url + "api/ended", headers=web.key)[0] == 200
    assert ask(web.url + "api/ended")[0] == ask(web.url + "api/ended", headers={"X-Nodeagent": "\xff"})[0] == 401
    assert ask(web.url + "api/jobs/any/cancel", b"")[0] == ask(web.url + "dashboards/any", b"")[0] == 401
    assert ask(web.url + "session", web.code.encode())[0] == ask(web.url + "session", b"")[0] == 401
    assert ask(web.url + "api%2Fended")[0] == ask(web.url.replace("/web/", "/api/jobs/"), headers=web.key)[0] == 404


@pytest.mark.parametrize(
    "header", [{"Host": "rebound.invalid"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}], ids=str
)
def test_other_sites_are_refused_even_with_the_key(web, header):
    assert ask(web.url + "api/ended", headers=web.key | header)[0] == 403


def test_every_file_that_the_page_names_is_served_under_a_strict_policy(web):
    with urllib.request.urlopen(web.url) as page:
        policy, names = page.headers["Content-Security-Policy"], re.findall(r'"(\w+\.\w+)"', page.read().decode())
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert {ask(web.url + name)[0] for name in names} == {200}
    assert ask(web.url + "routes.py")[0] == 404


def test_tail_starts_at_a_line_and_a_search_is_cut_at_its_limit(web, fleet):
    job = fleet.submit("--workers", 2, "seq", 1_000_000)
    fleet("wait", job)
    assert log_of(web, job, "rank=1&tail=15")[0] == log_of(web, job, "rank=1&tail=21")[0] == "999999\n1000000\n"
    assert log_of(web, job, "tail=16") == ("1000000\n" * 2, {"done": True, "cut": False})
    assert log_of(web, job, "rank=0&find=123456") == ("123456\n", {"done": True, "cut": False})
    found, end = log_of(web, job, "find=1")
    assert end["cut"]
    assert 1 << 20 <= len(found) < 2 << 20

    assert "has no rank 2" in log_of(web, job, "rank=2")[1]["error"]
    for query, cause in {"rank=-1": "rank must be", "tail=99999999": "to 1048576", "find=%0A": "printable"}.items():
        status, text = ask(f"{web.url}api/jobs/{job}/logs?{query}", headers=web.key)
        assert status == 400
        assert cause in text


def test_search_that_finds_nothing_ends_when_its_asker_leaves(web, fleet):
    fleet("wait", job := fleet.submit("echo", "a log to be searched"))
    (log,) = (each for each in fleet.home.glob("**/logs/0.log") if each.read_bytes() == b"a log to be searched\n")
    daemons = [psutil.Process(pid) for pid in fleet.up("--simulate", "2x4").values()]

    def has_it_open(process):
        with suppress(psutil.Error):
            return str(log) in [each.path for each in process.open_files()]

    os.truncate(log, 1 << 40)  # All of it a hole.
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{web.url}api/jobs/{job}/logs?find=z", headers=web.key)):
            reader = until(lambda: [*filter(has_it_open, (p for d in daemons for p in d.children(recursive=True)))])[0]
        until(lambda: not alive(reader.pid), timeout=20)
    finally:
        os.truncate(log, 0)


def test_port_that_is_taken_or_a_fleet_that_is_down_is_a_clear_error(web, fleet, tmp_path):
    assert "cannot listen on port" in fleet("web", "--port", urlsplit(web.url).port, code=2).stderr
    assert "no fleet is up" in Shell(tmp_path / "home", tmp_path)("web", code=1).stderr
