import pytest

from nodeagent import RefusedError
from nodeagent.client.defaults import project_table
from nodeagent.client.job_file import read_job_file
from nodeagent.config import load_config
from nodeagent.model.options import combine
from nodeagent.textfile import read_env_file

SAVED_AS = {
    "plain": lambda text: text.encode(),
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines and no last newline": lambda text: f"\n \n{text.rstrip()}".encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_env_file_reads_the_same_however_it_was_saved(tmp_path, save):
    lines = [
        "# a comment",
        "export A=1",
        " B = two words  # another",
        "URL=http://x/#top",
        'C="line\\nbreak # kept"',
        "D='$HOME\nand on'",
        "EMPTY=",
        "E=012",
    ]
    (tmp_path / "env").write_bytes(save("\n".join(lines) + "\n"))
    assert read_env_file(tmp_path / "env") == {
        "A": "1",
        "B": "two words",
        "URL": "http://x/#top",
        "C": "line\nbreak # kept",
        "D": "$HOME\nand on",
        "EMPTY": "",
        "E": "012",
    }


@pytest.mark.parametrize("line", ["hunter2", 'B="hunter2', "1B=hunter2"])
def test_bad_line_of_an_env_file_is_named_but_not_shown(tmp_path, line):
    (tmp_path / "env").write_text(f"A=1\n{line}\n")
    with pytest.raises(RefusedError, match="line 2 of") as refusal:
        read_env_file(tmp_path / "env")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_config_reads_the_same_however_it_was_saved(tmp_path, save):
    text = (
        '[Defaults]\nGPUS-per-node = 2\n[agent]\ngpus = [0, 1]\nports = "3000 - 3999"\n[agent.env]\nMixed_Case = "x"\n'
    )
    (tmp_path / "config").write_bytes(save(text))
    config = load_config(tmp_path / "config")
    assert config.defaults == {"gpus_per_node": 2}
    assert (config.agent.gpus, config.agent.ports, config.agent.env) == ("0,1", (3000, 3999), {"Mixed_Case": "x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agent]\nadress = '127.0.0.3'", r"adress under \[agent\] in .* is not a setting\n  try: address"),
        ("[agents]", "try: agent"),
        ("agent = 3", "must be a table"),
        ("[agent\n", "is not valid TOML.*line 1"),
        ("[agent.env]\nRANK = '1'", "RANK is set by nodeagent"),
        ("[coordinator]\nlisten = '0.0.0.0'", "must be ADDRESS:PORT"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2 << 20), "over the limit of 1 MiB"),
    ],
    ids=range(8),
)
def test_bad_config_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "config").write_text(text)
    with pytest.raises(RefusedError, match=message):
        load_config(tmp_path / "config")


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("export A=1;\nexport B=2 ; # two", {"A": "1", "B": "2"}),
        ("export A=1; export B='2';export C=3;export D=4;", {"A": "1", "B": "2", "C": "3", "D": "4"}),
        ('A="1";', {"A": "1"}),
        ("export ARCHS=8.0;9.0", {"ARCHS": "8.0;9.0"}),
        ("export DB=Server=x; Port=1", {"DB": "Server=x; Port=1"}),
        ("DB=Server=x; Port=1;", {"DB": "Server=x; Port=1;"}),
    ],
)
def test_semicolon_ends_an_export_and_is_otherwise_part_of_the_value(tmp_path, text, variables):
    (tmp_path / "env").write_text(text)
    assert read_env_file(tmp_path / "env") == variables


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (load_config, "[defaults]\nnodes =\xa02", "line 2.*no-break space"),
        (load_config, "[defaults]\nname = \u201cx\u201d\n", "line 2.*straight quotes"),
        (load_config, "[defaults]\nnodes = 2;\n", "line 2.*semicolon"),
        (load_config, "; Mine\n[defaults]\n", "line 1.*# to start a comment"),
        (load_config, "My config\n\n[defaults]\n", "line 1.*# before a title"),
        (load_config, "```toml\n[defaults]\n```\n", "line 1.*Markdown fence"),
        (read_env_file, "My variables\nA=1\n", "line 1.*# before a title"),
        (read_env_file, "A=1\n; B=2\n", "line 2.*# to start a comment"),
        (read_job_file, "\nMy job\n\nnodes: 2\n", ":2:.*# before a title"),
        (read_job_file, "gpus: 1\n; Mine\nname: x\n", ":2:.*# to start a comment"),
        (read_job_file, "```yaml\nnodes: 2\n```\n", ":1:.*Markdown fence"),
        (read_job_file, "name:\xa0x\nnodes: 2\n", ":1:.*no-break space"),
        (read_job_file, "env:\n\xa0\xa0name: x\n", ":2:.*no-break space"),
        (read_job_file, "command: python\xa0train.py\n", ":1:.*no-break space"),
    ],
)
def test_slip_from_pasting_or_from_another_format_is_named_with_its_line(tmp_path, read, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(RefusedError, match=f"(?s){message}"):
        read(tmp_path / "file")


@pytest.mark.parametrize("names", ["a, b-[0-3]", "a; b-[0-3];", "a b-[0-3]"])
def test_names_of_nodes_are_told_apart_however_they_are_separated(tmp_path, names):
    (tmp_path / "job.yaml").write_text(f"exclude-node: {names}")
    assert combine(read_job_file(tmp_path / "job.yaml").options).shape([]).excluded_nodes == ("a", "b-[0-3]")


@pytest.mark.parametrize("header", ["tool.nodeagent", "tool.NodeAgent", "TOOL.NODEAGENT"])
@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_projects_defaults_read_the_same_however_they_were_saved(tmp_path, header, save):
    (tmp_path / "pyproject.toml").write_bytes(save(f"[tool.uv]\n[{header}]\nNodes = 2\n"))
    assert project_table(tmp_path) == {"nodes": 2}


@pytest.mark.parametrize(("written", "account"), [("Submitter", "submitter"), ("Worker", "Worker")])
def test_submitter_is_a_word_in_any_case_and_an_account_keeps_its_own(tmp_path, written, account):
    (tmp_path / "config").write_text(f"[agent]\nrun_as = '{written}'")
    assert load_config(tmp_path / "config").agent.run_as == account
