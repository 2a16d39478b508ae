import os
import signal

import pytest
from hypothesis import settings

from nodeagent.raynode import QUIET_ENV
from tests.support import seal, uv_cache, wheels

pytest_plugins = ["tests.support.nvml", "tests.support.shell", "tests.support.secure"]

# Long files go first and short ones last, so that no worker is left to finish alone. A file goes by its longest match.
ORDER = [
    *("backends/test_contract_", "test_examples.py", "workers/test_init.py", "hosts/test_systemd.py"),
    "workers/",  # Mostly to one worker, while the others are busy with those above: these share a Ray cluster.
    *(
        "backends/",
        "web/test_page.py",
        "manual/",
        "test_docker.py",
        "faults/test_chaos.py",
        "faults/test_partitions.py",
    ),
    *("ray_clusters/", "workers/test_example.py", "workers/test_jobs.py", "ray_jobs/"),
    "",  # All the rest.
    *("backends/test_work.py", "backends/test_forwarding.py", "venvs/", "gpus/", "inputs/"),
]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    # A session that was started in the background ignores Ctrl-C, and so would every command that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not seal.is_sealed() and not hasattr(config, "workerinput"):
        wheels.prepare()
        seal.enter(config)
    # So it is with SIGHUP under nohup. A handler that does nothing is, unlike ignoring, not handed on.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_collection_modifyitems(items):
    def turn(item):
        matches = filter(item.nodeid.removeprefix("tests/").startswith, ORDER)
        return ORDER.index(max(matches, key=len))

    items.sort(key=turn)


def pytest_report_header():
    return f"sealed in a namespace: {'yes' if seal.is_sealed() else 'NO, this user cannot make one'}"


@pytest.fixture(scope="session", autouse=True)
def closed_world(tmp_path_factory):
    """What every test, and every process that it starts, inherits: a Ray that stays quiet, and no index."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".gitconfig").write_text("[user]\nname = test\nemail = test@example.com\n")
    with (
        uv_cache.lent(wheels.UV_CACHE, tmp_path_factory.mktemp("uv-cache")) as cache,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in list(os.environ):
            if name.startswith(("RAY_", "UV_", "XDG_", "NODEAGENT_", "CUDA_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in {
            **QUIET_ENV,
            "HOME": home,
            "NODEAGENT_LOCK_DIR": tmp_path_factory.getbasetemp().parent,
            "UV_CACHE_DIR": cache,
            "UV_FIND_LINKS": wheels.WHEELS,
            "UV_OFFLINE": "1",
            "UV_PYTHON_DOWNLOADS": "never",
        }.items():
            patch.setenv(name, str(value))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skip means that something was not installed, and that a test has silently stopped running."""
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped, with NO_SKIPS set: {report.longrepr}"
    return report
