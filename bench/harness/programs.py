"""Running other programs: `docker`, `git`, and the `hutch` command."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

HUTCH = Path(sys.executable).with_name("hutch")

Argument = str | os.PathLike[str]


async def output_of(*argv: Argument, input: str = "") -> str:
    def run() -> str:
        ended = subprocess.run(argv, input=input, capture_output=True, text=True)
        if ended.returncode:
            complaint = (ended.stdout + ended.stderr)[-2000:]
            raise RuntimeError(f"{' '.join(map(str, argv))} exited {ended.returncode}: {complaint}")
        return ended.stdout.strip()

    return await asyncio.to_thread(run)


async def docker(*arguments: Argument, input: str = "") -> str:
    return await output_of("docker", *arguments, input=input)


async def hutch(*arguments: Argument) -> str:
    return await output_of(HUTCH, *arguments)


async def container_of(sandbox_id: str) -> str:
    return await docker("ps", "--all", "--quiet", f"--filter=label=hutch.sandbox={sandbox_id}")
