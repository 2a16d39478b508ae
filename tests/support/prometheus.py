"""A real Prometheus, with the config, the rules and the dashboard's queries that are shipped in monitoring/."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import pytest

from tests.support.packages import write
from tests.support.waiting import until

MONITORING = Path(__file__).parents[2] / "monitoring"
_AGENTS_NAME = "agent.nodeagent.internal"

# Run under the prefix, which may be another network's: URL [CA_FILE SERVER_NAME].
_GET = """
import http.client, socket, ssl, sys, urllib.parse
url, *tls = sys.argv[1:]
url = urllib.parse.urlsplit(url)
connection = http.client.HTTPConnection(url.netloc)
connection.sock = socket.create_connection((url.hostname, url.port), 10)
if tls:
    connection.sock = ssl.create_default_context(cafile=tls[0]).wrap_socket(connection.sock, server_hostname=tls[1])
connection.request("GET", f"{url.path}?{url.query}")
sys.stdout.buffer.write(connection.getresponse().read())
"""


def require():
    if not (shutil.which("prometheus") and shutil.which("promtool")):
        pytest.skip("needs prometheus and promtool")


def promtool(*arguments, text=None):
    require()
    return _run(["promtool", *arguments], text)


def dashboard_queries():
    """As Grafana sends them with every node chosen."""
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$node", ".*") for panel in panels for target in panel.get("targets", ())]


def check_fleet(url, token, ca_pem, folder, prefix=()):
    """Asserts that a fleet on which a job is running can be monitored as the docs say."""
    with watching(url, token, ca_pem, folder, prefix) as prometheus:
        prometheus.check()


@contextmanager
def watching(url, token, ca_pem, folder, prefix=()):
    """`prefix` is a command, such as `ip netns exec X`, that execs what follows it."""
    require()
    config = (MONITORING / "prometheus.yml").read_text().replace("coordinator.example.com:7702", urlsplit(url).netloc)
    files = {
        "prometheus.yml": config.replace("_interval: 15s", "_interval: 500ms"),
        "alerts.yml": (MONITORING / "alerts.yml").read_text(),
        "nodeagent-ca.pem": ca_pem,
        "nodeagent-token": token,
    }
    folder = write(Path(folder).absolute(), files)
    promtool("check", "config", folder / "prometheus.yml")
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([*prefix, "prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=log)
    try:
        yield Prometheus(process, folder, prefix)
    finally:
        process.kill()
        process.wait()


class Prometheus:
    def __init__(self, process, folder, prefix):
        self._folder, self._prefix = folder, prefix

        def log_once_ready():
            log = (folder / "log").read_text()
            assert process.poll() is None, log
            return "Server is ready" in log and "Listening on" in log and log

        self._url = "http://" + re.search(r'"Listening on".* address=(\S+)', until(log_once_ready))[1]

    def query(self, expression, by=None):
        """The value of each series, by one of its labels or else by all."""
        found = self._api("query", query=expression)["result"]
        return {each["metric"][by] if by else str(each["metric"]): float(each["value"][1]) for each in found}

    def check(self):
        """A quantile over no events is NaN. That counts as data here: its series are there."""
        targets = until(self._targets_once_tried)
        assert [(each["scrapeUrl"], each["lastError"]) for each in targets if each["health"] != "up"] == []
        until(lambda: min(self.query("count_over_time(up[5m])").values(), default=0) >= 2)  # For rates.
        nodes = self.query('nodeagent_node_state{state="ready"}', by="node")
        assert self.query('up{job="nodeagent-agents"}', by="instance") == dict.fromkeys(nodes, 1) != {}

        for target in targets:
            url, is_agent = target["scrapeUrl"], target["scrapePool"] == "nodeagent-agents"
            name = _AGENTS_NAME if is_agent else urlsplit(url).hostname
            promtool("check", "metrics", text=self._get(url, self._folder / "nodeagent-ca.pem", name))
        assert [query for query in dashboard_queries() if not self.query(query)] == []
        rules = [rule for group in self._api("rules")["groups"] for rule in group["rules"]]
        assert {rule["health"] for rule in rules} == {"ok"}

    def _targets_once_tried(self):
        """Prometheus takes up what it has discovered every 5 s, so the agents may come a turn after the coordinator."""
        targets = self._api("targets")["activeTargets"]
        complaints = [line for line in (self._folder / "log").read_text().splitlines() if "level=error" in line]
        assert complaints == []
        complete = {each["scrapePool"] for each in targets} == {"nodeagent-coordinator", "nodeagent-agents"}
        return complete and all(each["health"] != "unknown" for each in targets) and targets

    def _api(self, path, **parameters):
        answer = json.loads(self._get(f"{self._url}/api/v1/{path}?{urlencode(parameters)}"))
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def _get(self, url, *tls):
        return _run([*self._prefix, sys.executable, "-I", "-S", "-c", _GET, url, *tls])


def _run(command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
