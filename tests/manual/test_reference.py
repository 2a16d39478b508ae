"""docs/reference.md, and the lists that it points to, have what there is, and nothing else."""

import inspect
import re
import tomllib
from dataclasses import fields

import nodeagent
from nodeagent.cli.commands import cli
from nodeagent.cli.flags import HELP
from nodeagent.config import AgentConfig, CoordinatorConfig
from tests.manual import reference
from tests.manual.pages import PAGES, blocks, code_spans, section
from tests.support.wheels import REPO

# Between nodeagent's own processes.
PRIVATE_VARIABLES = {"ARCHIVE", "COMPLETE", "LOCAL_RAY_DIR", "LOCAL_RAY_KEY", "POD_IP", "RUN_DIR", "SECRET_"}


def first_column(text):
    return {span for cell in re.findall(r"^\| (.*?) \|", text, re.MULTILINE) for span in code_spans(cell)}


def variables_in(text):
    return set(re.findall(r"\bNODEAGENT_([A-Z][A-Z_]*)", text))


def test_commands_and_flags_are_those_of_the_cli():
    text = reference.PAGE.read_text()
    assert text == reference.current(text), "python -m tests.manual.reference"


def test_job_flags_that_a_lasting_cluster_lacks_are_named():
    taken = {flag for each in cli.commands["ray"].commands["start"].params for flag in each.opts}
    named = re.search(r"`ray start` takes all but (.*?)\.\s", section("reference.md", "Job flags"), re.DOTALL)[1]
    assert set(code_spans(named)) == {f"--{name}" for name in HELP} - taken


def test_python_names_are_those_that_are_exported():
    assert first_column(section("reference.md", "Python")) == set(nodeagent.__all__)


def test_every_method_of_the_client_is_described():
    described = {span.partition("(")[0] for span in first_column(PAGES["python.md"].read_text()) if "(" in span}
    methods = {name for name, _ in inspect.getmembers(nodeagent.Client, callable) if not name.startswith("_")}
    assert described == methods - {"embedded", "close"}


def test_variables_are_those_in_the_source():
    source = "".join(path.read_text() for path in REPO.glob("nodeagent/**/*.py"))
    composed = {"AGENT__", "COORDINATOR__"}  # From the name of the config's table.
    assert variables_in(section("reference.md", "Variables")) == variables_in(source) - PRIVATE_VARIABLES | composed


def test_sample_config_has_every_key_of_the_daemons():
    [sample] = [tomllib.loads(block.text) for block in blocks("fleets.md") if block.language == "toml"]
    assert sample["coordinator"].keys() == {field.name for field in fields(CoordinatorConfig)}
    assert sample["agent"].keys() == {field.name for field in fields(AgentConfig)}
