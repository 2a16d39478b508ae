"""`web`."""

import os
import sys
from pathlib import Path

import click

from nodeagent.cli.common import connect, say


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="On 127.0.0.1.  [default: a free one]"
)
@click.option("--no-open", is_flag=True, help="Only print the address.")
def web(port: int, no_open: bool) -> None:
    """Open the fleet's page in your browser, signed in as you, until Ctrl-C.

    Each address that it prints signs one browser in.
    """
    import asyncio
    import signal
    from tempfile import TemporaryDirectory

    from nodeagent.client.web_proxy import WebProxy

    addresses: list[str] = []

    def announce(address: str) -> None:
        say("for another browser:" if addresses else "the page is served until Ctrl-C; this address signs you in:")
        addresses.append(address)
        click.echo(address)

    async def serve(proxy: WebProxy, folder: Path) -> None:
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        async with proxy.serving(port):
            if not no_open:
                _open_browser(addresses[0], folder)
            await stopped.wait()

    with TemporaryDirectory(prefix="nodeagent-web-") as folder:
        asyncio.run(serve(WebProxy(connect(), announce), Path(folder)))


def _open_browser(address: str, folder: Path) -> None:
    """By way of a private file, since everyone on the host can read a command line."""
    import threading
    import webbrowser

    if sys.platform == "linux" and not any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        return  # Or a text browser would take the terminal.
    (door := folder / "open.html").write_text(f'<!doctype html><meta http-equiv="refresh" content="0;url={address}">')
    threading.Thread(target=webbrowser.open, args=[door.as_uri()], daemon=True).start()  # It may wait for the browser.
