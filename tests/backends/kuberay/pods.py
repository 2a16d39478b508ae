"""Really runs a pod's containers, each in mount and pid namespaces of its own."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tests.backends.kuberay.control_plane import ApiError
from tests.backends.kuberay.loop import now
from tests.backends.kuberay.operator import ADDRESS

MISSING_IMAGE = "no-such-image:1"
GRACE = 1  # Seconds, whatever the pod asks for.


class Container:
    """One run of one."""

    def __init__(self, pod, spec):
        self.lines, self.started = [], now()
        self.env = pod.environment(spec)
        self.message = pod.folder / f"{spec['name']}.message"
        self.message.write_text("")
        mounts = [(pod.volumes[each["name"]], each["mountPath"]) for each in spec.get("volumeMounts", [])]
        mounts = [(str(source), path, read_only) for (source, read_only), path in mounts]
        mounts += [(str(pod.folder / "tmp"), "/pod")]
        if not spec["terminationMessagePath"].startswith("/dev/"):
            mounts += [(str(self.message), spec["terminationMessagePath"])]
        unshare = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        enter = [sys.executable, "-IS", Path(__file__).with_name("enter.py"), pod.folder / "root", pod.name[:63]]
        command = [*unshare, *enter, json.dumps(mounts), *spec["command"], *spec.get("args", [])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=self.env, start_new_session=True, **pipes)
        self.reader = threading.Thread(target=self._read, args=[pod.folder / f"{spec['name']}.log"], daemon=True)
        self.reader.start()

    def _read(self, copy):
        with self.process.stdout as output, copy.open("ab", buffering=0) as file:
            for line in output:
                self.lines.append((datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z"), line))
                file.write(line)

    def first_process(self):
        pid = self.process.pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def run(self, command):
        enter = ["nsenter", f"--target={self.first_process()}", "--mount", "--pid", "--uts", "--root", "--wd"]
        return subprocess.run([*enter, *command], env=self.env, capture_output=True)

    def end(self):
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.process.poll() is None:
                with suppress(OSError, ValueError):
                    os.kill(self.first_process(), number)
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(GRACE)
        self.process.kill()

    def terminated(self):
        code = self.process.wait()
        self.reader.join()
        state = {"exitCode": code if code >= 0 else 128 - code, "startedAt": self.started, "finishedAt": now()}
        return {
            "terminated": {**state, "reason": "Error" if code else "Completed", "message": self.message.read_text()}
        }


class Pod(threading.Thread):
    def __init__(self, kubelet, resource):
        super().__init__(daemon=True)
        self.kubelet, self.api, self.spec = kubelet, kubelet.api, resource["spec"]
        self.name, self.uid = resource["metadata"]["name"], resource["metadata"]["uid"]
        self.address = resource["metadata"].get("annotations", {}).get(ADDRESS, "127.0.0.1")
        self.folder = kubelet.folder / f"{self.name}-{self.uid[:4]}"
        self.runs = []  # Of its main container.
        self.ending = threading.Event()

    def run(self):
        [main] = self.spec["containers"]
        for name in ("root", "tmp"):
            (self.folder / name).mkdir(parents=True)
        self.report("Pending", {"waiting": {"reason": "ContainerCreating"}})
        if main["image"] == MISSING_IMAGE:
            waiting = {"reason": "ImagePullBackOff", "message": f'Back-off pulling image "{MISSING_IMAGE}"'}
            self.report("Pending", {"waiting": waiting})
            self.ending.wait()
        while not self.ending.is_set() and not self.mount():
            self.ending.wait(0.1)
        for spec in self.spec.get("initContainers", []):
            while not self.ending.is_set() and self.attend(Container(self, spec))["terminated"]["exitCode"]:
                self.ending.wait(0.2)
        state, last = None, {}
        while not self.ending.is_set():
            self.runs.append(container := Container(self, main))
            state = self.attend(container, main, last)
            if self.spec["restartPolicy"] == "Never" or self.ending.is_set():
                break
            self.report("Running", state, last)
            last = state
        failed = not state or state["terminated"]["exitCode"]
        self.report("Failed" if failed else "Succeeded", state or {"waiting": {"reason": "ContainerCreating"}}, last)

    def attend(self, container, spec=None, last=None):
        """Until it ends. With `spec`, the pod's status says that it runs, and then that it is ready."""
        running, ready = {"running": {"startedAt": container.started}}, False
        probes = [spec[key] for key in ("startupProbe", "readinessProbe") if key in spec] if spec else []
        if spec:
            self.report("Running", running, last)
        while container.process.poll() is None and not self.ending.wait(0.05 if ready else 0.2):
            while probes and self.passes(container, probes[0]):
                probes.pop(0)
            if spec and not probes and not ready:
                self.report("Running", running, last, ready := True)
        container.end()
        return container.terminated()

    def passes(self, container, probe):
        with suppress(OSError, ValueError):
            if "exec" in probe:
                return container.run(probe["exec"]["command"]).returncode == 0
            url = f"http://{self.address}:{probe['httpGet']['port']}{probe['httpGet']['path']}"
            urllib.request.urlopen(url, timeout=2).close()
            return True
        return False

    def mount(self):
        """False while a ConfigMap or a Secret is missing."""
        self.volumes = {}
        try:
            self.environment(self.spec["containers"][0])
            for volume in self.spec.get("volumes", []):
                folder = Path(volume["hostPath"]["path"]) if "hostPath" in volume else self.folder / volume["name"]
                folder.mkdir(exist_ok=True)
                self.volumes[volume["name"]] = folder, "projected" in volume
                for source in volume.get("projected", {}).get("sources", []):
                    found = self.api("GET", f"configmaps/{source['configMap']['name']}")
                    for name, text in found.get("data", {}).items():
                        (folder / name).write_text(text)
                    for name, text in found.get("binaryData", {}).items():
                        (folder / name).write_bytes(base64.b64decode(text))
        except ApiError:
            return False
        return True

    def environment(self, spec):
        env = {**self.kubelet.image_env, "TMPDIR": "/pod", "HOSTNAME": self.name}
        for each in spec.get("env", []):
            if reference := each.get("valueFrom", {}).get("secretKeyRef"):
                env[each["name"]] = base64.b64decode(self.secret(reference["name"])[reference["key"]]).decode()
            else:
                expand = r"\$(\$)|\$\((\w+)\)"
                env[each["name"]] = re.sub(expand, lambda m: m[1] or env.get(m[2], m[0]), each.get("value", ""))
        return env

    def secret(self, name):
        if name not in self.kubelet.secrets:
            self.kubelet.secrets[name] = self.api("GET", f"secrets/{name}")["data"]
        return self.kubelet.secrets[name]

    def report(self, phase, state, last=None, ready=False):
        [main] = self.spec["containers"]
        container = {"name": main["name"], "image": main["image"], "imageID": "", "ready": ready}
        container |= {"restartCount": max(0, len(self.runs) - 1), "state": state, "lastState": last or {}}
        conditions = [{"type": "PodScheduled", "status": "True"}, {"type": "Ready", "status": str(ready)}]
        status = {"phase": phase, "conditions": conditions, "containerStatuses": [container]}
        try:
            self.api("PATCH", f"pods/{self.name}/status", {"metadata": {"uid": self.uid}, "status": status})
        except ApiError as error:
            if not self.ending.is_set():
                self.kubelet.errors.append(error)
