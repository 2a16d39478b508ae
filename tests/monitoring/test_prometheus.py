"""What is shipped in monitoring/, under a real Prometheus."""

import re

import pytest

from tests.support import prometheus
from tests.support.prometheus import MONITORING, dashboard_queries, promtool
from tests.support.waiting import until


def test_every_alert_has_a_test_and_passes_it():
    alerts = re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r"Nodeagent\w+", (MONITORING / "alerts_test.yml").read_text()))
    promtool("test", "rules", MONITORING / "alerts_test.yml")


def test_alerts_dashboard_and_docs_name_only_metrics_that_exist_and_the_docs_name_all():
    """A misspelt name would make an alert that never fires."""
    repo = MONITORING.parent
    modules = (path.read_text() for path in (repo / "nodeagent").glob("*/*.py"))
    source = "".join(text for text in modules if "from prometheus_client" in text)
    served = set(re.findall(r'"nodeagent_(\w+)"', source))
    used = "\n".join([(MONITORING / "alerts.yml").read_text(), *dashboard_queries()])
    assert {name.removesuffix("_bucket") for name in re.findall(r"nodeagent_(\w+)", used)} <= served
    assert served <= set(re.findall(r"`(\w+)`", (repo / "docs/metrics.md").read_text()))


@pytest.mark.slow
def test_prometheus_finds_a_fleet_with_tls_fills_the_dashboard_and_alerts_on_a_lost_node(secure, tmp_path):
    prometheus.require()
    for name in ("a", "b"):
        secure.join(name)
    token, user = secure.admin.create_token("monitor").token, secure.variables("member", "ada")
    with prometheus.watching(secure.endpoints.url, token, secure.ca, tmp_path / "prometheus") as watcher:
        job = secure.shell.submit("sleep", "inf", env=user)
        until(lambda: watcher.query('nodeagent_gpu_allocated{user="ada"}', by="job_id") == {job: 1})
        watcher.check()

        secure.shell("run", "true", env=user)
        quantiles = [query for query in dashboard_queries() if "quantile" in query]
        until(lambda: all(any(value > 0 for value in watcher.query(query).values()) for query in quantiles))
        assert watcher.query('ALERTS{alertstate="firing"}') == {}
        secure.admin.revoke(node="b")
        until(lambda: watcher.query('ALERTS{alertname="NodeagentNodeUnreachable"}', by="node") == {"b": 1})
