"""A job's own venv: a few small files that see a shared venv's packages, and take whatever the job installs."""

import os
import py_compile
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from nodeagent.venvs.errors import BuildError
from nodeagent.venvs.python import Python

# Named to be read last: what the job installs, editable or not, comes before the shared venv.
SITES_FILE = "zz_nodeagent.pth"

# How installers start a script: with a shebang or, where the path is long or has spaces, by way of sh.
_LAUNCHER = re.compile(rb"#!/bin/sh\n'''exec' .*python.*\n' '''\n|#!(?!/usr/bin/env)\S*/python[\d.t]*(?P<flags> .*)?\n")
_OWN_TO_A_VENV = re.compile(r"\..*|pyvenv\.cfg|CACHEDIR\.TAG|lib64|bin|python[\d.t]*")
_NOT_A_SCRIPT = re.compile(r"(?i)(de)?activate([._].*)?|pydoc\.bat|python[\d.t]*(-config)?")
_MAX_SHEBANG = 127

# The last of the finders, so that any copy of the venv's own wins, an editable one too.
_FINDER = """\
import sys


class Nodeagent:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "nodeagent":
            from importlib.machinery import PathFinder

            return PathFinder.find_spec(name, [{folder!r}])


sys.meta_path.append(Nodeagent)
"""
NEXT_SITECUSTOMIZE = """
sys.path[:] = [entry for entry in sys.path if entry != {folder!r}]
this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = this
"""
_ACTIVATE = 'export VIRTUAL_ENV={venv}\nexport PATH="$VIRTUAL_ENV/bin:$PATH"\n'


def create(venv: Path, python: Python, sites: Iterable[Path]) -> None:
    """Makes a venv whose Python also sees the packages, and runs the .pth files, in `sites`."""
    site, scripts = venv / python.site, venv / "bin"
    site.mkdir(parents=True)
    scripts.mkdir()
    (venv / "lib64").symlink_to("lib")
    home = os.path.dirname(python.executable)
    (venv / "pyvenv.cfg").write_text(
        f"home = {home}\ninclude-system-site-packages = false\nversion = {python.version}\n"
    )
    (scripts / "python").symlink_to(python.executable)
    for name in ("python3", f"python{python.minor}"):
        (scripts / name).symlink_to("python")
    (scripts / "activate").write_text(_ACTIVATE.format(venv=_quote(venv)))
    (finder := site / "_nodeagent_finder.py").write_text(_finder(), encoding="utf-8")
    if python.minor == "{}.{}".format(*sys.version_info):  # Or every worker compiles it, as they all start at once.
        py_compile.compile(str(finder))
    lines = [f"import site; site.addsitedir({str(each)!a})\n" for each in sites]
    (site / SITES_FILE).write_text("".join([*lines, "import _nodeagent_finder\n"]))


def adopt_files(shared: Path, venv: Path) -> None:
    """Gives `venv` the scripts of `shared`, and the data that packages look for under sys.prefix."""
    adopt_scripts(shared / "bin", venv)
    _link_data(shared, venv)


def adopt_scripts(folder: Path, venv: Path) -> None:
    for entry in os.scandir(folder):
        if not _NOT_A_SCRIPT.fullmatch(entry.name) and entry.is_file() and os.access(entry, os.R_OK):
            adopt_script(Path(entry), venv / "bin" / entry.name)


def adopt_script(script: Path, copy: Path) -> None:
    """A Python script is copied to start the Python beside `copy`, which sees the project. All else is linked."""
    copy.unlink(missing_ok=True)
    with script.open("rb") as file:
        start = file.read(4096)
        if not (launcher := _LAUNCHER.match(start)):
            copy.symlink_to(script)
            return
        body = start[launcher.end() :] + file.read()
    python, flags = copy.with_name("python"), (launcher["flags"] or b"").decode()
    header = f"#!{python}{flags}\n"
    if len(os.fsencode(header)) > _MAX_SHEBANG or re.search(r"\s", str(python)):
        header = f"#!/bin/sh\n'''exec' {_quote(python)}{flags} \"$0\" \"$@\"\n' '''\n"
    _write_program(copy, os.fsencode(header) + body)


def add_pip(venv: Path) -> None:
    """Without one here, `pip install` would find the next pip on PATH, and change the Python that it belongs to."""
    for name in ("pip", "pip3"):
        if not os.path.lexists(venv / "bin" / name):
            _write_program(
                venv / "bin" / name, os.fsencode(f'#!/bin/sh\nVIRTUAL_ENV={_quote(venv)} exec uv pip "$@"\n')
            )


def add_uv(folder: Path, uv: Path | None) -> tuple[str, ...]:
    """Makes a folder for PATH that holds only uv."""
    if uv is None:
        return ()
    tools = folder / "tools"
    tools.mkdir()
    (tools / "uv").symlink_to(uv)
    _write_program(tools / "uvx", os.fsencode(f'#!/bin/sh\nexec {_quote(uv)} tool run "$@"\n'))
    return (str(tools),)


def wrap_interpreter(folder: Path, interpreter: Path) -> tuple[tuple[str, ...], dict[str, str]]:
    """The PATH folders and the variables under which an existing Python runs as it is, and finds nodeagent."""
    if not (interpreter.is_file() and os.access(interpreter, os.X_OK)):
        state = "is not executable" if interpreter.exists() else "does not exist"
        raise BuildError(f"the interpreter {interpreter} {state}", "install it at the same path on every node")
    site, scripts = folder / "site", folder / "bin"
    site.mkdir(parents=True)
    (site / "sitecustomize.py").write_text(_finder() + NEXT_SITECUSTOMIZE.format(folder=str(site)), encoding="utf-8")
    path = [str(interpreter.parent)]
    # Beside /usr/bin/python3.12, `python` is another one or missing. A link would hide from Python that it is a venv's.
    siblings = [interpreter.with_name(name) for name in ("python", "python3")]
    if not all(sibling.exists() and sibling.samefile(interpreter) for sibling in siblings):
        scripts.mkdir()
        path.insert(0, str(scripts))
        for sibling in siblings:
            _write_program(scripts / sibling.name, os.fsencode(f'#!/bin/sh\nexec {_quote(interpreter)} "$@"\n'))
    return tuple(path), {"PYTHONPATH": str(site)}


def _finder() -> str:
    return _FINDER.format(folder=str(Path(__file__).absolute().parents[2]))


def _link_data(source: Path, copy: Path, depth: int = 0) -> None:
    """File by file: through a linked folder, a job's installs would land in the shared venv."""
    for entry in os.scandir(source):
        if (depth == 0 or (depth == 1 and source.name == "lib")) and _OWN_TO_A_VENV.fullmatch(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            (copy / entry.name).mkdir(exist_ok=True)
            _link_data(Path(entry), copy / entry.name, depth + 1)
        else:
            os.symlink(entry, copy / entry.name)


def _write_program(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    path.chmod(0o755)


def _quote(path: Path) -> str:
    return "'" + str(path).replace("'", "'\"'\"'") + "'"
