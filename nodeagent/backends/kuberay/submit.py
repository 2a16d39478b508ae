"""The submitter pod's program: sends the job to Ray, copies its log, and leaves the result as the pod's last message.

It runs by path under the image's Python, which may be older than ours, and has aiohttp as part of Ray. It exits with 0
whatever the job's result, so that Kubernetes replaces it only if it was itself lost. The next one finds the job.
"""

from __future__ import annotations

import asyncio
import io
import json
import os
import re
import signal
import sys
import tarfile
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from shlex import quote
from typing import Any

import aiohttp

FILES = Path(__file__).parent
STOP = FILES.parent / "run/stop"  # The client makes this file.
PATIENCE = 300  # Seconds without the head.
BROKEN = (aiohttp.ClientError, asyncio.TimeoutError, ConnectionError)
PREAMBLE = re.compile(r"\A.*Runtime env is setting up\.\n")


def working_dir() -> bytes:
    """The code and the script as the zip file that Ray wants. Ray restores no run bits or links, so a script does."""
    result, repairs = io.BytesIO(), []
    start = Path(os.environ.get("NODEAGENT_ARCHIVE", "/none"))
    packed = b"".join(part.read_bytes() for part in sorted(start.parent.glob(f"{start.name}*")))
    with zipfile.ZipFile(result, "w", zipfile.ZIP_DEFLATED) as zipped:
        if packed:
            with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                for member in archive:
                    path = quote(f"./{member.name}")
                    if member.issym():
                        repairs.append(f'mkdir -p "$(dirname {path})"; ln -sfn -- {quote(member.linkname)} {path}\n')
                    elif content := archive.extractfile(member):
                        zipped.writestr(member.name, content.read())
                        repairs += [f"chmod +x {path}\n"] * bool(member.mode & 0o100)
        zipped.writestr(".nodeagent/script.sh", "".join(repairs) + (FILES / "script.sh").read_text("utf-8"))
    return result.getvalue()


class Submitter:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.http = http
        self.job = json.loads((FILES / "job.json").read_text("utf-8"))
        self.id = os.environ["RAY_JOB_SUBMISSION_ID"]
        self.path = f"/api/jobs/{self.id}"
        self.copied = 0  # Characters of the log.
        self.copying: asyncio.Task[bool] | None = None
        self.timed_out = False

    async def run(self) -> tuple[int, str]:
        heard = time.monotonic()
        while True:
            try:
                if result := await self.step():
                    return result
                heard = time.monotonic()
            except BROKEN as error:
                if STOP.exists() or time.monotonic() - heard > PATIENCE:
                    return 1, f"the Ray head does not answer: {type(error).__name__}"
            await asyncio.sleep(0.25)

    async def step(self) -> tuple[int, str] | None:
        """The exit code and the reason, once there are any."""
        async with self.http.get(self.path) as reply:
            if reply.status == 404:
                if self.copying or STOP.exists():
                    return 1, "the Ray head has restarted, and the job is lost"
                return await self.submit()
            reply.raise_for_status()
            info = await reply.json()
        if info["status"] in ("SUCCEEDED", "FAILED", "STOPPED"):
            # Ray closes the stream once it has sent all. The second is for one that had broken before.
            if not self.copying or not await self.copying:
                await self.copy_log()
            return self.result(info)
        if not self.copying or self.copying.done():
            self.copying = asyncio.create_task(self.copy_log())
        limit = self.job["time_limit"]
        self.timed_out = bool(limit) and time.time() > info["start_time"] / 1000 + limit
        if self.timed_out or STOP.exists():
            async with self.http.post(f"{self.path}/stop") as reply:
                reply.raise_for_status()
        return None

    async def submit(self) -> tuple[int, str] | None:
        runtime_env = self.job["runtime_env"]
        if self.job["ships_code"]:
            secrets = {name: os.environ[f"NODEAGENT_SECRET_{name}"] for name in self.job["secrets"]}
            runtime_env["env_vars"] = {**runtime_env.get("env_vars", {}), **secrets}
            runtime_env["working_dir"] = f"gcs://_ray_pkg_{self.id}.zip"
            async with self.http.put(
                f"/api/packages/gcs/_ray_pkg_{self.id}.zip", data=io.BytesIO(working_dir())
            ) as reply:
                reply.raise_for_status()
        request = {"submission_id": self.id, "entrypoint": self.job["entrypoint"], "runtime_env": runtime_env}
        async with self.http.post("/api/jobs/", json=request) as reply:
            if reply.status == 400:
                return 1, f"Ray refused the job: {(await reply.text()).strip().splitlines()[-1]}"
            reply.raise_for_status()
        return None

    async def copy_log(self) -> bool:
        """Says whether it got to the end."""
        seen = 0
        # Ray writes this only after it has started the command, whose output may so come first.
        notice = f"Running entrypoint for job {self.id}: {self.job['entrypoint']}\n"
        with suppress(*BROKEN):
            async with self.http.ws_connect(f"{self.path}/logs/tail", max_msg_size=0) as stream:
                async for message in stream:
                    if message.type is not aiohttp.WSMsgType.TEXT:
                        break
                    text = (message.data if seen else PREAMBLE.sub("", message.data)).replace(notice, "")
                    sys.stdout.buffer.write(text[max(0, self.copied - seen) :].encode(errors="replace"))
                    sys.stdout.flush()
                    seen += len(text)
                    self.copied = max(self.copied, seen)
                return stream.close_code == aiohttp.WSCloseCode.OK
        return False

    def result(self, info: dict[str, Any]) -> tuple[int, str]:
        code = info.get("driver_exit_code")
        if info["status"] == "SUCCEEDED":
            return 0, "the command exited with code 0"
        if info["status"] == "STOPPED":
            limit = self.job["time_limit"]
            return (124, f"it reached its time limit of {limit:g} s") if self.timed_out else (143, "it was stopped")
        if code:
            code = code if code > 0 else 128 - code
            return code, f"the command exited with code {code}"
        print(info.get("message"), flush=True)
        return 1, "Ray could not run the command; the log says why"


async def main() -> None:
    token = os.environ.get("RAY_AUTH_TOKEN")
    async with aiohttp.ClientSession(
        f"http://{os.environ['RAY_DASHBOARD_ADDRESS']}",
        headers={"Authorization": f"Bearer {token}"} if token else {},
        timeout=aiohttp.ClientTimeout(total=120, connect=10),
    ) as http:
        submitter = Submitter(http)
        code, reason = await submitter.run()
    result = {"exit_code": code, "reason": reason[:500], "cancelled": reason == "it was stopped"}
    (FILES.parent / "result").write_text(json.dumps(result))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # A container's first process ignores it by default.
    asyncio.run(main())
