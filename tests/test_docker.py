"""The image, built by buildah and used as docs/docker.md says.

There is no engine here, so `Image.start` does its part: pid and mount namespaces, on the host's network.
"""

import json
import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support import debian, seal
from tests.support.shell import alive, finish, kill
from tests.support.waiting import until
from tests.support.wheels import REPO, WHEELS

pytestmark = [pytest.mark.slow, pytest.mark.long]

COORDINATOR = "coordinator --config /etc/nodeagent/coordinator.toml --state-dir /var/lib/nodeagent/coordinator"
ENGINE = """
    set -e
    mount --rbind /dev "$1/dev"
    mount -t proc proc "$1/proc"
    mount --bind "$2" "$1/var/lib/nodeagent"
    shift 2
    exec "$@"
"""
COPY = 'tar -C "$1" --exclude=./{usr/share/{doc,locale,man},usr/lib/systemd,var/{cache,lib}/apt} -c . | tar -C "$2" -x'
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


class Image:
    def __init__(self, folder, base):
        self._folder, self._driver, self._started = folder, "overlay", []
        self._import(base)
        arguments = ["--build-arg=BASE=localhost/base", "--build-arg=INDEX_FLAGS=--no-index --find-links /wheels"]
        arguments += ["--build-arg=UV_COMPILE_BYTECODE=0"]
        flags = ["--format=docker", "--pull-never", f"--volume={WHEELS}:/wheels:ro", "--tag=localhost/nodeagent"]
        self._buildah("build", *flags, *arguments, REPO)
        self._root = self._buildah("mount", self._buildah("from", "--pull-never", "localhost/nodeagent"))
        self._config = json.loads(self._buildah("inspect", "localhost/nodeagent"))["Docker"]["config"]

    def start(self, volume, *arguments, user="root"):
        """As `docker run --volume VOLUME:/var/lib/nodeagent --user USER IMAGE ARGUMENTS`."""
        if not (volume := self._folder / volume).exists():
            shutil.copytree(f"{self._root}/var/lib/nodeagent", volume)
        unshare = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", ENGINE, "-", self._root, volume]
        command = [*self._config["Entrypoint"], *(arguments or self._config["Cmd"])]
        self._started.append(subprocess.Popen([*unshare, *self._inside(user), *command], **PIPES))
        return self._started[-1]

    def exec(self, container, *command, user="root"):
        enter = ["nsenter", f"--target={init_of(container).pid}", "--mount", "--pid"]
        return subprocess.run([*enter, *self._inside(user), *command], **PIPES)

    def health(self, container, user="root"):
        return self.exec(container, *self._config["Healthcheck"]["Test"][1:], user=user)

    def close(self):
        for container in self._started:
            if container.poll() is None:  # Process 1 itself: `--kill-child` is forgotten when the user changes.
                kill(init_of(container).pid)
            container.communicate()
        self._buildah("rmi", "--all", "--force")  # Or pytest would keep them after a failure.

    def _import(self, base):
        try:
            self._buildah("from", "--name", "base", "scratch")
        except AssertionError:  # Within a container, say. vfs works anywhere, and copies every layer whole.
            shutil.rmtree(self._folder / "storage", ignore_errors=True)
            self._driver = "vfs"
            self._buildah("from", "--name", "base", "scratch")
        subprocess.run(["bash", "-o", "pipefail", "-c", COPY, "-", base, self._buildah("mount", "base")], check=True)
        self._buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "base")
        self._buildah("commit", "--rm", "base", "localhost/base")

    def _inside(self, user):
        return ["chroot", f"--userspec={user}:{user}", self._root, "env", "-i", *self._config["Env"]]

    def _buildah(self, *arguments):
        storage = [
            f"--root={self._folder}/storage",
            f"--runroot={self._folder}/run",
            f"--storage-driver={self._driver}",
        ]
        env = {**os.environ, "BUILDAH_ISOLATION": "chroot"}
        return finish(subprocess.Popen(["buildah", *storage, *arguments], env=env, **PIPES)).stdout.strip()


def init_of(container):
    [init] = until(psutil.Process(container.pid).children)
    return init


def await_line(container, text):
    said = []
    assert any(said.append(line) or text in line for line in container.stderr), "".join(said)


@pytest.fixture
def image(tmp_path):
    base = debian.root()
    if not (shutil.which("buildah") and seal.is_sealed()):
        pytest.skip("needs buildah, and a network namespace in which the fleet's ports are free")
    image = Image(tmp_path, base)
    yield image
    image.close()


def test_image_runs_both_daemons_and_a_job_which_ends_with_its_container(image, shell):
    lines = finish(image.start("head", "init", "--address", "127.0.0.1", "--port", "7790", "--admin", "ada")).stdout
    join, login = (re.search(rf"nodeagent ({command} .*)", lines)[1].split() for command in ("join", "login"))
    coordinator = image.start("head", *COORDINATOR.split(), user="nodeagent")
    await_line(coordinator, "serving /metrics")
    made = image.exec(coordinator, "nodeagent", "token", "create", "--join", user="nodeagent")
    assert made.returncode == 0, made.stderr
    finish(image.start("node", *join, "--address", "127.0.0.77", "--run-as", "worker"))
    agent = image.start("node")
    await_line(agent, "connected: to the coordinator")
    for health in (image.health(coordinator, user="nodeagent"), image.health(agent)):
        assert health.returncode == 0, health.stderr

    shell(*login)
    shell.write(
        {"job.py": "import getpass, sys; print(getpass.getuser(), sys.base_prefix, open('/proc/1/comm').read())"}
    )
    assert shell("run", "--gpus", 0, "python", "job.py").stdout.split() == ["worker", "/usr", "dumb-init"]
    init = init_of(agent)
    until(lambda: [child.name() for child in init.children()] == ["nodeagent"])  # No supervisor stays as a zombie.

    [daemon] = init.children()
    daemon.suspend()
    assert "timed out" in image.health(agent).stderr
    daemon.resume()

    shell.running("--gpus", 0, "sleep", "inf")
    [worker] = (each for each in init.children(recursive=True) if each.name() == "sleep")
    init.send_signal(signal.SIGTERM)  # As `docker stop` does.
    finish(agent)
    assert not alive(worker.pid)
