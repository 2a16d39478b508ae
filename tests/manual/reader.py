"""Someone who types the manual into bash, line by line."""

import os
import re
from contextlib import suppress

import psutil

from tests.support.shell import SCRIPTS, Shell, alive
from tests.support.terminal import CTRL_C, Terminal
from tests.support.waiting import until
from tests.support.wheels import REPO

_PATIENCE = 200

# Commands that keep the terminal: what they show once they work, and the keys that end them.
_INTERACTIVE = {
    r"nodeagent (web|forward)": (r"http://127\.0\.0\.1:\d+", CTRL_C),
    r"nodeagent top": (r"USED BY", "q"),
    r"nodeagent run --tty": (r"[#$] $", "exit\n"),
}


class Reader:
    def __init__(self, shell):
        bash = Shell(shell.home, shell.cwd)
        bash.program = ["bash", "--norc", "--noediting", "-o", "pipefail", "+o", "histexpand"]
        env = {"PATH": f"{SCRIPTS}:{os.environ['PATH']}", "REPO": str(REPO), "BROWSER": "true"}
        self._terminal = Terminal(bash, columns=120, env=env)
        self._terminal.type("PS1='<exit $?>' PS2='<more'$'>'\n")
        self._terminal.expect("<exit 0>")

    def follow(self, script):
        """Returns what the terminal has shown meanwhile. Every command must succeed."""
        start = len(self._terminal.output)
        for line in script.splitlines():
            code = self._enter(line)
            shown = self._terminal.output[start:].decode(errors="replace").replace("\r\n", "\n")
            # A failure within $(...) leaves no exit code.
            assert code in (None, "0"), f"{line}\n\n{shown}"
            assert not re.search("^(error|Error|Traceback)", shown, re.MULTILINE), f"{line}\n\n{shown}"
        return shown

    def close(self):
        """Also ends whatever is still running."""
        left = psutil.Process(self._terminal.process.pid).children()
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        until(lambda: not any(alive(process.pid) for process in left))
        self._terminal.close()
        self._terminal.process.wait()

    def _enter(self, line):
        """The exit code; or None if bash wants more, or the command was ended by hand."""
        self._terminal.type(f"{line}\n")
        interactive = [answer for command, answer in _INTERACTIVE.items() if re.match(command, line)]
        for shows, keys in interactive:
            assert not self._terminal.expect(f"(<exit \\d+>)|{shows}", _PATIENCE)[1], self._terminal.output.decode()
            self._terminal.type(keys)
        code = self._terminal.expect(r"<exit (\d+)>|<more>", _PATIENCE)[1]
        return None if interactive and code == "130" else code
