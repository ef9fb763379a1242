"""The floor: a CLI under plain `docker run -i`, from hutch's own snapshot, with its warm compile cache."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from bench.harness.programs import docker
from bench.harness.rig import Rig
from bench.harness.stopwatch import Contender, Stopwatch
from hutch_bridge import layout

NAME = "bare Docker"
PI = [
    "pi",
    "--mode",
    "rpc",
    "--offline",
    "--no-approve",
    "--no-themes",
    "--provider",
    "custom",
    "--model",
    "trial",
]


class Cli:
    """A CLI that speaks JSON lines."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    def send(self, message: dict[str, Any]) -> None:
        self._process.stdin.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> dict[str, Any]:
        if line := await self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"the bare CLI exited {await self._process.wait()}")

    async def ask(self, message: dict[str, Any]) -> None:
        self.send(message)
        while (answer := await self.receive()).get("id") != message["id"]:
            pass
        if "error" in answer:
            raise RuntimeError(f"the bare CLI refused {message}: {answer}")


@contextlib.asynccontextmanager
async def running(rig: Rig, image: str, argv: Sequence[str], *options: str) -> AsyncIterator[Cli]:
    name = f"bench-{os.urandom(6).hex()}"
    process = await asyncio.create_subprocess_exec(
        *("docker", "run", "--interactive", f"--name={name}", f"--label={rig.label}", "--workdir=/workspace"),
        *(f"--env=NODE_COMPILE_CACHE={layout.CACHE}", f"--entrypoint={layout.BIN}/{argv[0]}"),
        *(*options, image, *argv[1:]),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        limit=1 << 26,
    )
    try:
        yield Cli(process)
    finally:
        await docker("rm", "--force", name)
        await process.communicate()


def start_pi(rig: Rig, image: str, count: int = 1) -> Contender:
    """Until each of `count` has answered `get_state`."""

    async def contender() -> float:
        async with contextlib.AsyncExitStack() as stack:

            async def start() -> None:
                pi = await stack.enter_async_context(running(rig, image, PI, "--network=none"))
                await pi.ask({"id": "ready", "type": "get_state"})

            with Stopwatch() as watch:
                await asyncio.gather(*(start() for _ in range(count)))
        return watch.seconds

    return contender
