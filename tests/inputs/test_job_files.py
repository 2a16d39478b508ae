"""How a job file is read. None of this needs a fleet."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from nodeagent import RefusedError
from nodeagent.client.draft import draft
from nodeagent.model.options import READERS, as_flag, read_layer
from nodeagent.model.spec import Array, LastingCluster, Shape
from tests.support.packages import write
from tests.support.wheels import REPO

SCHEMA = json.loads((REPO / "docs/job.schema.json").read_text())
TWO = "groups:\n  a: {command: [a], gpus: 2, env: {X: a, Y: a}}\n  b: {command: [b], gpus: 0}\n"
LAUGHS = "x-0: &0 [a, a]\n" + "".join(f"x-{n}: &{n} [{f'*{n - 1}, ' * 9}]\n" for n in range(1, 10))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv("NODEAGENT_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)

    def read(text, *command, defaults=None, **flags):
        Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return draft(command, Path(), read_layer(flags, as_flag), defaults or {}, path=Path("job.yaml")).spec

    return read


def test_file_says_what_the_flags_say(read):
    text = """
        version: 1
        command: [python, train.py]
        nodes: 2
        Gpus_Per-Node: 4
        ray: yes
        time: 1:30:00
        priority: -5
        preemptible: On
        after: [a, 012]
        array: 3
        max-running: 2
        gpu-memory: 40G
        node-label: {rack: 01}
        on-node: a, b[1,2]
        name:
    """
    flags = {"nodes": 2, "gpus_per_node": 4, "ray": True, "time": "90m", "priority": -5, "preemptible": True}
    flags |= {"after": ["a", "012"], "array": 3, "max_running": 2, "gpu_memory": "40G", "node_label": "rack=01"}
    spec = read(text)
    assert spec == read("", "python", "train.py", on_node=["a", "b[1,2]"], **flags)
    assert (spec.priority, spec.array, spec.group.shape.only_nodes) == (-5, Array(3, 2), ("a", "b[1,2]"))


def test_values_stay_as_typed(read):
    typed = ["no", "012", "1e5", "1:30:00", "3.10", "null", "0x1F", "2024-01-01", "$HOME"]
    spec = read(f"command: [{', '.join(typed)}]\nenv:\n  E:\n" + "".join(f"  V{n}: {v}\n" for n, v in enumerate(typed)))
    assert (list(spec.group.command), list(spec.env.values())) == (typed, ["", *typed])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_saved_on_windows_reads_the_same(read, encoding):
    assert read(TWO.replace("\n", "\r\n").encode(encoding)) == read(TWO)


def test_command_in_a_string_is_a_line_of_shell_unless_that_is_turned_off(read):
    text = "command: echo '$RANK  x'\n"
    assert read(text).group.command == ("bash", "-c", "echo '$RANK  x'")
    assert read(text, shell=False).group.command == ("echo", "$RANK  x")
    assert read(text, "other", "a b").group.command == ("other", "a b")


def test_flags_override_the_file_which_overrides_the_defaults(read):
    spec = read(
        "command: [a]\nnodes: 2\ngrace: 1\nenv: {A: f, B: f}", defaults={"grace": 9, "retries": 3}, gpus=3, env="B=x"
    )
    assert (spec.group.shape, spec.grace, spec.retries) == (Shape(gpus=3, workers=1), 1, 3)
    assert spec.env == {"A": "f", "B": "x"}


def test_groups_take_defaults_from_the_top_from_anchors_and_from_their_host(read):
    spec = read("""
        x-served: &served {service: yes, gpus: 1, command: [serve]}
        command: [train]
        workers: 3
        groups:
          plain:
          host: {nodes: 2, gpus-per-node: 4}
          guest: {colocate: host, command: [vllm, serve]}
          cpu: {<<: *served, gpus: 0}
    """)
    assert [(group.command[0], group.shape, group.service, group.colocate) for group in spec.groups] == [
        ("train", Shape(3, False, 1, 1), False, None),
        ("train", Shape(2, True, 4), False, None),
        ("vllm", Shape(2, True, 4, 1), False, "host"),
        ("serve", Shape(1, False, 0, 1), True, None),
    ]


def test_flag_applies_to_every_group_or_is_refused_by_name(read):
    spec = read(TWO, gpu_model="h100", exclude_node="bad", env="X=flag")
    assert [(g.shape.gpu_model, g.shape.excluded_nodes) for g in spec.groups] == [("h100", ("bad",)), (None, ("bad",))]
    assert {**spec.env, **spec.group.env} == {"X": "flag", "Y": "a"}
    with pytest.raises(RefusedError, match="--nodes could be meant for any of the groups a, b"):
        read(TWO, nodes=2)
    with pytest.raises(RefusedError, match="the command could be meant"):
        read(TWO, "python")


def test_default_that_has_no_meaning_is_passed_over_and_such_a_flag_is_refused(read):
    defaults = {"gpu_model": "h100", "max_running": 2}
    assert read("command: [a]", defaults=defaults, gpus=0).group.shape == Shape(gpus=0, workers=1)
    assert draft((), Path(), {"ray": True}, {"array": 2}, LastingCluster()).spec.array is None
    with pytest.raises(RefusedError, match="--gpu-model has no meaning without GPUs"):
        read("command: [a]", gpus=0, gpu_model="h100")
    with pytest.raises(RefusedError, match="--max-running has no meaning without --array"):
        read("command: [a]", max_running=2)


def test_groups_whose_venvs_lie_in_different_folders_share_one_root(read, tmp_path, monkeypatch):
    write(tmp_path, {".git/HEAD": "", "tools.txt": "", "app/pyproject.toml": "[project]\nname='a'\nversion='1'"})
    monkeypatch.chdir("app")
    spec = read("command: [a]\ngroups: {a: {}, b: {requirements: ../tools.txt}}")
    assert (spec.code.workdir, [group.venv.path for group in spec.groups]) == ("app", ["app", "tools.txt"])


def test_venv_digest_follows_the_requirements_and_not_the_code(read, tmp_path):
    def digest(files):
        write(tmp_path, files)
        return read("command: [python, a.py]").venv_digest

    assert digest({"a.py": ""}) == ""
    assert digest({"requirements.txt": "x"}) == digest({"a.py": "pass"}) != digest({"requirements.txt": "y"})
    script = "# /// script\n# dependencies = ['%s']\n# ///\n"
    assert digest({"a.py": script % "x"}) == digest({"a.py": script % "x" + "pass"}) != digest({"a.py": script % "y"})


MISTAKES = [
    ("gpu_per_node: 2", "2: gpu_per_node is not a setting of a job file\n  try: gpus_per_node"),
    ("nodes: two", "2: nodes must be a whole number"),
    ("nodes: 1\nworkers: 1", "2: nodes cannot be combined with job.yaml:3: workers"),
    ("nodes: 1\nnodes: 2", "3: nodes is set twice; the first is at job.yaml:2"),
    ("in-place: no\nin_place: no", "3: in_place is set twice"),
    ("ray: maybe", "2: ray must be true or false"),
    ("env:\n  A: 1\n  RANK: 0", "4: RANK"),
    ("env:\n  A: [1]", "3: A in env must be a single value"),
    ("env:\n- A: 1", "3: env must be a mapping, or a list of NAME=VALUE"),
    ("env:\n\tA: 1", "3: this is not valid YAML.*\n  try: spaces in place of tabs"),
    ("name: 'open\n\n", "2: this is not valid YAML.*\n  try: close the quote"),
    ("name: *nobody", "2: this is not valid YAML: found undefined alias"),
    ('name: "\\UFFFFFFFF"', "2: this is not valid YAML"),
    ('setup: "a\\0"', "2: an escape"),
    ("name: \x07", "2: there is a character that YAML forbids"),
    ("name: !!python/name:os.getcwd x", "2: the tag"),
    ("---\nname: b", "2: .*\n  try: one job in each file"),
    ("version: 2", "2: this nodeagent reads job files of version 1 only"),
    ("service: true", "2: service is for a group"),
    ("groups: [a]", "2: groups must map"),
    ("groups:\n  a:\n    time: 1h", "4: time is for the whole job"),
    ("groups:\n  A b: {}", "3: 'A b' cannot name a group"),
    ("groups:\n  a: {service: true}", "2: every group is a service"),
    ("groups:\n  trainer: {}\n  b: {colocate: traner}", "4: colocate must name.*\n  try: trainer"),
    ("groups:\n  a: {requirements: none.txt}", "3: in the group a, there is no requirements file"),
    ("ray: true\ngroups: {a: , b: }", "2: a Ray job has one worker group"),
    ("x-a: " + "[" * 100_000, "2: this is nested more than 16 deep"),
    ("x-a: &a [*a]", "2: .*an alias of itself"),
    ("x-a: [" + "a," * 30_000, "2: the file has more than 20000 values"),
    (LAUGHS, r"\d+: aliases expand the file"),
    (f"x-a: &a {'a' * 50_000}\nx-b: [{'*a,' * 50}]", "2: aliases expand the file"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message[:40] for _, message in MISTAKES])
def test_mistake_is_refused_with_its_line(read, text, message):
    with pytest.raises(RefusedError, match=f"^job.yaml:{message}"):
        read(f"command: [a]\n{text}")


def test_published_schema_is_current_and_has_every_flag(shell):
    assert json.loads(shell("schema").stdout) == SCHEMA, "nodeagent schema > docs/job.schema.json"
    assert READERS.keys() <= SCHEMA["properties"].keys()


def test_schema_accepts_the_examples():
    examples = [path.read_text() for path in (REPO / "examples").glob("*/job.yaml")]
    examples += re.findall(r"```yaml\n([^#].*?)```", (REPO / "docs/job-files.md").read_text(), re.DOTALL)
    assert len(examples) >= 3
    for text in examples:
        jsonschema.validate(yaml.safe_load(text), SCHEMA)


@pytest.mark.parametrize("text", ["nodez: 1", "nodes: 0", "ray: maybe", "groups: {a: {time: 1h}}", "groups: {A: {}}"])
def test_schema_rejects_mistakes(text):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
