"""What the manual's prose takes for granted, and which of its blocks cannot be run here.

A block of shell or Python that is not in `NOT_RUN` is run, so a new one needs nothing here if it works as it stands.
"""

import sys
from dataclasses import dataclass, field

from tests.support.packages import script
from tests.support.wheels import RAY

# By page and first words: the test that does the same in its own way, or why none can.
NOT_RUN = {
    ("README.md", "python3 -m venv .venv && .venv/bin/pip install . "): "tests/test_examples.py",
    ("README.md", "python3 -m venv .venv && .venv/bin/pip install -e"): "it runs these tests",
    ("README.md", "sudo nodeagent init"): "tests/hosts/test_systemd.py",
    ("architecture.md", "python -m tests.simulator"): "tests/cores/test_simulated_faults.py",
    ("backends.md", "nodeagent run --target"): "tests/backends/contract.py",
    ("docker.md", "docker build"): "tests/test_docker.py",
    ("docker.md", "flags="): "tests/test_docker.py",
    ("doctor.md", "#!/bin/sh"): "it is a file, and needs a mount",
    ("faults.md", "# With the coordinator stopped"): "tests/faults/test_restarts.py",
    ("gpus.md", "nodeagent agent --gpus"): "it needs real GPUs",
    ("install.md", "sudo sh -c"): "tests/hosts/conftest.py",
    ("install.md", "$ sudo nodeagent init"): "tests/hosts/test_systemd.py",
    ("install.md", "sudo nodeagent init"): "tests/hosts/test_systemd.py",
    ("install.md", "sudo systemctl disable"): "it needs an installed host, and destroys it",
    ("isolation.md", "mkdir /sys/fs/cgroup"): "tests/accounts/test_cgroups.py",
    ("metrics.md", "cd monitoring"): "tests/monitoring/test_prometheus.py",
    ("performance.md", "python -m benchmarks"): "it takes half an hour, and needs an idle machine",
    ("ray.md", "nodeagent ray start dev"): "tests/ray_clusters/test_lasting_clusters.py",
    ("ray.md", "export RAY_AUTH_TOKEN"): "tests/ray_clusters/test_lasting_clusters.py",
    ("ray.md", "# In a clone of NeMo-RL"): "it needs NeMo-RL, verl and real GPUs",
    ("security.md", "nodeagent token create"): "tests/security/test_users.py",
}

# It goes on for as long as it may where it has a time limit, so that a page can do things to a running job.
_TRAIN = """
    import os, pathlib, time
    pathlib.Path(os.environ["NODEAGENT_OUTPUT_DIR"], "checkpoints").mkdir(exist_ok=True)
    pathlib.Path(os.environ["NODEAGENT_OUTPUT_DIR"], "checkpoints", "last.pt").touch()
    print("training")
    time.sleep(3600 * ("NODEAGENT_DEADLINE" in os.environ))
"""
FILES = {"train.py": _TRAIN, "evaluate.py": "", "report.py": "", "compare.py": ""}

_WITH_EXTRAS = """
    [project]
    name = "demo"
    version = "1"
    optional-dependencies = { vllm = [], mcore = [], te = [] }
"""
_WITH_RAY = f"""
    [project]
    name = "demo"
    version = "1"
    requires-python = "=={sys.version_info.major}.{sys.version_info.minor}.*"
    dependencies = ["ray=={RAY}"]
    optional-dependencies = {{ policy = [] }}
"""
_POLICY = """
    class Policy:
        def __init__(self, learning_rate): ...
        def train(self, batch): return sum(batch)
"""
_GROUPS = "groups: {trainer: {command: echo hello, workers: 2}, inference: {command: echo hello, workers: 2}}"

# With no cluster to send it to, the job is planned, and what would follow is left out.
_ONLY_PLANNED = {r"(job\.start\(.*)\)\n(?s:.*)": r"assert \1, dryrun=True)\n"}


@dataclass(frozen=True)
class Scene:
    files: dict[str, str] = field(default_factory=dict)  # Beside FILES.
    before: str = ""  # Typed first.
    changes: dict[str, str] = field(default_factory=dict)  # Regular expressions, for what a reader would fill in.
    runs_python: str = "python page.py"  # That file has all of the page's Python.
    own_fleet: bool = False  # The page starts its own. The others have a local one of 4 x 8.
    shows_output: bool = False  # Its blocks of output are exactly what is printed.


SCENES = {
    "README.md": Scene(own_fleet=True),
    "backends.md": Scene(changes=_ONLY_PLANNED),
    "dgx-cloud.md": Scene(before="export RUNAI_SECRET=secret", changes=_ONLY_PLANNED),
    "doctor.md": Scene(changes={r"(nodeagent doctor.*?) +#": r"\1 || [ $? = 1 ] #"}),  # This host may fail a check.
    "fleets.md": Scene(own_fleet=True, changes={"/srv/": "$PWD/", ":770": ":3070"}),
    "gpus.md": Scene(own_fleet=True),
    "groups.md": Scene({"job.yaml": _GROUPS}, "nodeagent run --name JOB -f job.yaml"),
    "inside.md": Scene(
        before="nodeagent submit --workers 4 --time 1h -- python train.py",
        changes={"nvidia-smi": "hostname", "tensorboard .* 6006": "python -m http.server --bind 127.0.0.1 6006"},
    ),
    "job-files.md": Scene(before='mkdir examples && cp -r "$REPO/examples/groups" examples'),
    "kuberay.md": Scene(changes=_ONLY_PLANNED),
    "metrics.md": Scene(own_fleet=True),
    "replay.md": Scene(shows_output=True),
    "venvs.md": Scene({"pyproject.toml": _WITH_EXTRAS, "job.py": script()}, changes={"gpu-07": "sim-0"}),
    "worker-groups.md": Scene(
        {"pyproject.toml": _WITH_RAY, "my_project/policy.py": _POLICY},
        changes={"first_half, second_half": "[1, 2], [3, 4]", r"(losses = .*)": r"\1\nassert losses == [3, 7]"},
        runs_python="nodeagent run --ray --gpus 4 -- python page.py",
    ),
}
