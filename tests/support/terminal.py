"""A user at a real pseudo-terminal."""

import fcntl
import os
import re
import select
import struct
import termios
import time

CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal:
    """Runs `nodeagent ARGUMENTS` as the foreground process of a new terminal. `output` is all that it has shown."""

    def __init__(self, shell, *arguments, rows=24, columns=80, env=None):
        self.output, self._read_to = b"", 0
        self._master, self._slave = os.openpty()
        self.resize(rows, columns)
        self._modes = termios.tcgetattr(self._slave)
        self.process = shell.start(
            *arguments,
            env={"TERM": "xterm-256color", **(env or {})},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    @property
    def restored(self):
        """Whether the terminal is in the modes that it began with: echo, line editing and so on."""
        return termios.tcgetattr(self._slave) == self._modes

    def type(self, keys):
        os.write(self._master, keys.encode())

    def resize(self, rows, columns):
        """The kernel sends SIGWINCH, as when a window is dragged."""
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def expect(self, pattern, timeout=60):
        """Waits for a regular expression to match what has been shown since the last match, and returns the match."""
        deadline = time.monotonic() + timeout
        while not (found := re.search(pattern, self.output.decode(errors="replace")[self._read_to :])):
            assert self._read_more(deadline), f"it exited with {self.process.poll()}, and no {pattern!r}: {self.output}"
        self._read_to += found.end()
        return found

    def wait(self, timeout=60):
        """Reads on until the command has exited, and returns its code."""
        deadline = time.monotonic() + timeout
        while self._read_more(deadline):
            pass
        return self.process.returncode

    def close(self):
        """As when the window is closed: the command gets SIGHUP."""
        if self._master is not None:
            os.close(self._slave)
            os.close(self._master)
            self._master = None

    def _read_more(self, deadline):
        """False once the command has exited, and all its output is read."""
        while True:
            assert time.monotonic() < deadline, f"it is still running, and has shown: {self.output}"
            exited = self.process.poll() is not None
            if select.select([self._master], [], [], 0 if exited else 0.05)[0]:
                self.output += os.read(self._master, 1 << 16)
                return True
            if exited:
                return False
