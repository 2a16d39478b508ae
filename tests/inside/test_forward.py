"""`forward`."""

import os
import socket
import threading
import urllib.request

import pytest

from nodeagent import NotFoundError
from tests.support.shell import finish

# It answers only once the whole request has come.
REVERSER = """
import os, socket
server = socket.create_server((os.environ["HOST"], 0), family=socket.AF_INET6 if ":" in os.environ["HOST"] else 2)
print("port", server.getsockname()[1], "of", os.environ["RANK"], flush=True)
while True:
    with server.accept()[0] as stream:
        stream.sendall(stream.makefile("rb").read()[::-1])
"""


def serving(fleet, host, *flags):
    """The job, and each rank's port."""
    job = fleet.running(*flags, "--env", f"HOST={host}", "--", "python", "-c", REVERSER)
    lines = fleet.wait_for_output(job.id, "\n", len(job.workers)).splitlines()
    return job, {int(rank): int(port) for _, port, _, rank in map(str.split, lines)}


def exchange(stream, data):
    with stream:
        stream.sendall(data)
        stream.shutdown(socket.SHUT_WR)
        return stream.makefile("rb").read()


def test_web_server_is_reached_until_the_job_ends(fleet):
    fleet.write({"page.txt": "from the job"})
    job = fleet.running("--", "python", "-m", "http.server", "--bind", "127.0.0.1", 0)
    port = fleet.wait_for_output(job.id, "...").split()[5]
    process = fleet.start("forward", job.id, port)
    url = process.stdout.readline().strip()
    assert url != f"http://127.0.0.1:{port}"  # The job has that one, on this same host.
    assert urllib.request.urlopen(f"{url}/page.txt").read() == b"from the job"
    assert "--local-port 0" in fleet("forward", job.id, port, "--local-port", port, code=2).stderr
    fleet("cancel", job.id)
    assert "has ended" in finish(process).stderr


@pytest.mark.parametrize("host", ["0.0.0.0", "127.0.0.9"])
def test_connections_at_once_carry_every_byte_and_can_be_half_closed(fleet, host):
    job, ports = serving(fleet, host)
    sent, received = [os.urandom(3 << 20) for _ in range(3)], {}
    with fleet.client() as client:
        forward = client.forward(job, ports[0])

    def ask(data):
        received[data] = exchange(socket.create_connection(("127.0.0.1", forward.port)), data)

    with forward:
        threads = [threading.Thread(target=ask, args=[data]) for data in sent]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert received == {data: data[::-1] for data in sent}


def test_only_ports_of_the_jobs_own_processes_on_that_node_are_reached(fleet):
    job, ports = serving(fleet, "127.0.0.1", "--nodes", 2, "--gpus-per-node", 1)
    _, another_jobs = serving(fleet, "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as bystander, fleet.client() as client:
        assert exchange(client.open_socket(job, ports[1], rank=1), b"ab") == b"ba"
        for port in (bystander.getsockname()[1], another_jobs[0], ports[1]):
            with pytest.raises(NotFoundError, match=f"listens on port {port}; they listen on {ports[0]}$"):
                client.open_socket(job, port)
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
