"""A user at a shell, with the real `nodeagent` command and real daemons."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from uv import find_uv_bin

from nodeagent import Client
from tests.support import wheels
from tests.support.packages import write
from tests.support.waiting import until

SCRIPTS = Path(sysconfig.get_path("scripts"))


class Shell:
    def __init__(self, home, cwd):
        self.home, self.cwd = home, cwd
        self.env = {**os.environ, "NODEAGENT_HOME": str(home)}
        self.program = [SCRIPTS / "nodeagent"]
        self._started = []
        cwd.mkdir(parents=True, exist_ok=True)

    def write(self, files):
        return write(self.cwd, files)

    def configure(self, toml):
        write(self.home, {"config.toml": toml})

    def start(self, *arguments, env=None, cwd=None, **options):
        """Starts `nodeagent ARGUMENTS`. It is killed, if need be, when the test ends."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [*self.program, *(each if isinstance(each, bytes) else str(each) for each in arguments)]
        process = subprocess.Popen(command, env=self.env | (env or {}), cwd=self.cwd / (cwd or ""), **options)
        self._started.append(process)
        return process

    def __call__(self, *arguments, code=0, **options):
        """Runs `nodeagent ARGUMENTS`, and checks its exit code."""
        return finish(self.start(*arguments, **options), code)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def submit(self, *arguments, **options):
        return self("submit", *arguments, **options).stdout.strip()

    def running(self, *arguments, **options):
        """Submits a job, and returns its status once it runs."""
        job = self.submit(*arguments, **options)
        with self.client() as client:
            status = next(status for status in client.watch(job) if status.state not in ("queued", "preparing"))
        assert status.state == "running", status.reason
        return status

    def wait_for_output(self, job, text, count=1):
        seen = b""
        with self.client() as client:
            for chunk in client.logs(job, follow=True):
                if (seen := seen + chunk.data).count(text.encode()) >= count:
                    return seen.decode()
        raise AssertionError(f"the job ended without printing {text!r}: {seen.decode()}")

    @contextmanager
    def client(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("NODEAGENT_HOME", str(self.home))
            with Client() as client:
                yield client

    def up(self, *arguments, **options):
        """Brings up a local fleet of this shell's own, and returns its daemons' pids by name."""
        found = self.json("local", "up", *arguments, **options)
        return {"coordinator": found["coordinator"]["pid"], **{each["name"]: each["pid"] for each in found["agents"]}}

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.kill()
                process.wait()


def finish(process, code=0):
    out, err = process.communicate()
    assert process.returncode == code, f"{process.args} exited with {process.returncode}:\n{out}\n{err}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(*pids, how=signal.SIGKILL):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)
    until(lambda: not any(map(alive, pids)))


def wait_for(path):
    """Python source, for a job, that waits until the test makes this file."""
    return f"import os, time\nwhile not os.path.exists({str(path)!r}): time.sleep(0.02)\n"


@pytest.fixture
def shell(tmp_path):
    """With an empty NODEAGENT_HOME, in an empty folder, and with no fleet."""
    shell = Shell(tmp_path / "home", tmp_path / "project")
    yield shell
    shell.close()
    if (shell.home / "state" / "local" / "layout.json").exists():
        shell("local", "down")


@pytest.fixture(scope="session")
def shared_fleet(closed_world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    shell = Shell(folder / "home", folder)
    shell.up("--simulate", "2x4", env={"DAEMON_CANARY": "from the daemons' shell"})
    yield shell
    shell("local", "down")


@pytest.fixture
def fleet(shared_fleet, tmp_path):
    """A shell in an empty folder, with an idle local fleet of two simulated nodes with four GPUs each."""
    shell = Shell(shared_fleet.home, tmp_path / "project")
    yield shell
    shell.close()
    with shell.client() as client:
        for job in [client.cancel(job) for job in reversed(client.jobs())]:
            client.wait(job)
        assert {gpu.state for gpu in client.gpus()} == {"free"}


def _python_with(folder, *requirements):
    uv = find_uv_bin()
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", folder / "bin/python", *requirements], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="session")
def minimal_ray(closed_world, tmp_path_factory):
    """For `--interpreter`: a Python whose Ray has no dashboard, and so starts in half the time."""
    return _python_with(tmp_path_factory.mktemp("minimal-ray"), f"ray=={wheels.RAY}")


@pytest.fixture(scope="session")
def older_ray(closed_world, tmp_path_factory):
    """A Python with the oldest supported Ray, its `ray job` command included."""
    return _python_with(tmp_path_factory.mktemp("older-ray"), f"ray[default]=={wheels.OLDER_RAY}")


@pytest.fixture(scope="session")
def older_minimal_ray(closed_world, tmp_path_factory):
    return _python_with(tmp_path_factory.mktemp("older-minimal-ray"), f"ray=={wheels.OLDER_RAY}")
