"""What can be checked without a fleet: links, commands' spelling, and the files that the pages show."""

import ast
import json
import subprocess
import tomllib

import click
import pytest

import nodeagent
from nodeagent.backends.targets import find_target
from nodeagent.cli.commands import cli
from nodeagent.cli.flags import given
from nodeagent.client.defaults import project_table
from nodeagent.client.job_file import read_job_file
from nodeagent.config import load_config
from nodeagent.model.options import READERS, as_flag, read_layer
from tests.manual.pages import BLOCKS, PAGES, SHELL, anchors, code_spans, links, nodeagent_commands, prose
from tests.manual.scenes import NOT_RUN, SCENES
from tests.support.packages import lock, project
from tests.support.wheels import REPO


def written_in(*languages):
    return pytest.mark.parametrize("block", [each for each in BLOCKS if each.language in languages], ids=str)


def command_of(words):
    """The command that the first words name, and the rest."""
    command = cli
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"{command.name} has no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(PAGES[page]):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            target = PAGES[page].parent / file if file else PAGES[page]
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_readme_leads_to_every_page():
    assert {f"docs/{page}" for page in PAGES if page != "README.md"} <= set(links(PAGES["README.md"]))


def test_every_block_is_in_a_language_that_is_checked():
    assert {block.language for block in BLOCKS} <= {*SHELL, "python", "toml", "yaml", "json", ""}


def test_scenes_and_exceptions_are_for_what_the_pages_still_have():
    assert SCENES.keys() <= PAGES.keys()
    for (page, start), reason in NOT_RUN.items():
        assert any(block.page == page and block.text.startswith(start) for block in BLOCKS), (page, start)
        assert not reason.startswith("tests/") or (REPO / reason).exists()


@written_in(*SHELL)
def test_shell_is_valid_and_the_cli_takes_its_commands(block):
    subprocess.run(["bash", "-n"], input=block.typed, text=True, check=True)
    for words in nodeagent_commands(block.text):
        command, arguments = command_of(words)
        values = command.make_context(command.name, arguments).params
        if "gpus_per_node" in values:
            read_layer({name: value for name, value in given(values).items() if name in READERS}, as_flag)


@written_in("")
def test_no_command_hides_in_a_block_of_output(block):
    assert not any(line.startswith(("nodeagent ", "$ ")) for line in block.text.splitlines())


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_in_the_prose_exist(page):
    for span in code_spans(prose(PAGES[page])):
        for words in nodeagent_commands(span) if span.removeprefix("sudo ").startswith("nodeagent ") else ():
            if words[0].islower():
                command, arguments = command_of(words)
                known = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
                own = arguments[: [*arguments, "--"].index("--")]
                assert {word for word in own if word.startswith("--")} <= known, span


@written_in("python")
def test_python_is_valid_and_imports_only_public_names(block):
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nodeagent"):
            assert node.module == "nodeagent"
            assert {alias.name for alias in node.names} <= set(nodeagent.__all__)


@written_in("toml")
def test_config_is_accepted(block, tmp_path, monkeypatch):
    tools = tomllib.loads(block.text).get("tool", {})
    if "uv" in tools:
        lock(project(tmp_path, toml=block.text))
    elif tools:
        assert project_table(project(tmp_path, toml=block.text))
    else:
        monkeypatch.setenv("NODEAGENT_HOME", str(tmp_path))
        (tmp_path / "config.toml").write_text(block.text)
        for name in load_config().targets:
            find_target(name).executor(with_secrets=False)


@written_in("yaml")
def test_job_file_is_accepted(block, tmp_path):
    if not block.text.startswith("apiVersion:"):  # KubeRay's tests run with that Role.
        (tmp_path / "job.yaml").write_text(block.text)
        read_job_file(tmp_path / "job.yaml")


@written_in("json")
def test_json_is_valid(block):
    json.loads(block.text)
