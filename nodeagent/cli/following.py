"""Stays with a job: says what it waits for, shows its output, and passes on a Ctrl-C."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nodeagent.cli.common import one_line, say
from nodeagent.errors import NodeagentError

if TYPE_CHECKING:
    from nodeagent.client.client import Client
    from nodeagent.model.status import JobStatus, LogChunk


Output = Iterator[tuple[str, "LogChunk"]]  # Each with its job's id, if there are several jobs.


def follow(client: "Client", job: "JobStatus", cancel_on: Sequence[signal.Signals], keep_in: Path | None) -> int:
    """Returns the code to exit with. `keep_in` is a folder for copies of the logs."""
    canceller = Canceller(client, job, cancel_on)
    try:
        if is_array(job):
            from nodeagent.cli.arrays import ArrayOutput

            chunks, plain = iter(ArrayOutput(client, job)), False
        else:
            chunks = of_one_job(client.logs(job, follow=True))  # From its first attempt, however soon that ends.
            plain = len(await_start(client, job).workers) == 1
        chunks = _keeping(chunks, keep_in) if keep_in else chunks
        try:
            show_logs(chunks, plain=plain)
        except NodeagentError as error:  # The job is more than its logs.
            say(f"the logs are incomplete: {error.message}")
        except OSError:
            if canceller.signal is None:
                raise
            for _ in chunks:  # The terminal, or `tee`, went with the signal. A checkpoint's last words are still kept.
                pass
        job = client.wait(job)
    finally:
        canceller.finish()

    from nodeagent.cli import arrays, report

    kept = [f"logs: {keep_in}"] if keep_in and keep_in.exists() else []
    more = arrays.epilogue(client, job) if is_array(job) else report.whereabouts(job)
    for line in [*kept, *more, report.outcome(job)]:
        say(line)
    interrupted = job.state == "cancelled" or (is_array(job) and job.exit_code)
    return 128 + canceller.signal if canceller.signal and interrupted else job.exit_code or 0


def await_start(client: "Client", job: "JobStatus") -> "JobStatus":
    """Says what the job is waiting for, until it runs or has ended."""
    said: dict[str, str] = {}

    def tell(subject: str, sentence: str, gist: str) -> None:
        if said.get(subject) != gist:
            said[subject] = gist
            say(one_line(f"{subject}: {sentence}"))

    for status in client.watch(job):
        for node in status.nodes[:8]:
            if node.progress:
                tell(node.name, node.progress, node.progress)
        if status.state in ("queued", "preparing", "running") and status.reason_code != "preparing":
            # In a busy queue, the numbers in the sentence change with every job that comes or goes.
            tell(f"job {status.id}", status.reason, status.reason_code if status.state == "queued" else status.reason)
        if status.started_at is not None and (status.state != "preparing" or len(status.attempts) > 1):
            break
    return status


def of_one_job(chunks: Iterable["LogChunk"]) -> Output:
    return (("", chunk) for chunk in chunks)


def show_logs(chunks: Output, *, plain: bool) -> None:
    from nodeagent.cli.transcript import Transcript

    transcript = Transcript(sys.stdout.buffer, sys.stderr.buffer, plain=plain)
    for job, chunk in chunks:
        transcript.write(chunk, job)
    transcript.finish()


def is_array(job: "JobStatus") -> bool:
    return job.id == job.array_id


class Canceller:
    """The first signal cancels the job, and the output goes on to its end. A Ctrl-C after that leaves at once."""

    def __init__(self, client: "Client", job: "JobStatus", signals: Sequence[signal.Signals]) -> None:
        self.signal: int | None = None
        self._client, self._job = client, job
        self._thread = threading.Thread(target=self._cancel, daemon=True)  # A handler may interrupt gRPC itself.
        for number in signals:
            signal.signal(number, self._on_signal)

    def finish(self) -> None:
        if self.signal is not None:
            self._thread.join()

    def _on_signal(self, number: int, frame: object) -> None:
        if self.signal is None:
            self.signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)
            self._thread.start()

    def _cancel(self) -> None:
        try:
            self._client.cancel(self._job)
            say(f"cancelling job {self._job.id}")
        except NodeagentError as error:
            say(f"error: job {self._job.id} was not cancelled: {error}")


def _keeping(chunks: Output, folder: Path) -> Output:
    for job, chunk in chunks:
        whose = ("setup", chunk.node) if chunk.rank is None else (chunk.group, f"rank-{chunk.rank}")
        try:
            (folder / job).mkdir(parents=True, exist_ok=True)
            with (folder / job / f"{'-'.join(filter(None, whose))}.log").open("ab") as log:
                log.write(chunk.data)
        except OSError as error:  # A full quota must not end the run.
            say(f"warning: the rest of the logs cannot be kept in {folder}: {error.strerror}")
            yield job, chunk
            yield from chunks
            return
        yield job, chunk
