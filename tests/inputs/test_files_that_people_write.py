import pytest

from nodeagent import RefusedError
from nodeagent.config import load_config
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
