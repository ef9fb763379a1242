"""`run` and `resume`."""

from __future__ import annotations

import asyncio
import os
from argparse import Namespace

from hutch import inventory
from hutch.agent.attachments import encode_image
from hutch.agent.front import Agent
from hutch.agent.turns import MAX_MESSAGE, check_message
from hutch.cli import background, starting
from hutch.cli.arguments import SANDBOX, SPEC, Argument, flag, takes
from hutch.cli.screen import DIM, err, out, report
from hutch.cli.sitting import Sitting
from hutch.cli.wording import program
from hutch.errors import HutchError, UsageError
from hutch.inventory import Backlog
from hutch.threads import in_thread
from hutch.turn import Turn

TURN = (
    Argument("prompt", metavar="PROMPT", nargs="?", help="the task; - reads it from standard input"),
    Argument("--image", metavar="FILE", action="append", default=[], help="attach a picture to the prompt"),
    flag("-d", "--detach", help="print the sandbox's id, and go on in the background"),
)


@takes(SPEC, *TURN, *starting.NEW_SANDBOX, *starting.DISPLAY)
async def run(args: Namespace) -> int:
    """Give a new sandbox a task. Afterwards the sandbox is stopped, and kept for `resume`."""
    if args.prompt is None and os.isatty(0):
        raise UsageError(
            f'give it a task, as in `hutch run {args.spec} "Fix the tests"`, or use `hutch chat`'
        )
    prompt = await _read_prompt("-" if args.prompt is None else args.prompt, args)
    return await _carry_out(*await starting.load(args.spec, args), prompt, args)


@takes(
    Argument("sandbox", nargs="?", **SANDBOX.options),
    *TURN,
    flag("--all", help="finish the turns of every parked sandbox, as after a reboot"),
    starting.ALLOW,
    starting.TAKEOVER,
    *starting.DISPLAY,
)
async def resume(args: Namespace) -> int:
    """Finish a sandbox's unfinished turns, and then give it the prompt, if there is one."""
    if args.all == (args.sandbox is not None):
        raise UsageError("name one sandbox, or give --all")
    if args.all:
        if args.allow or args.takeover or args.image:
            raise UsageError("--all takes no options but --detach and --json")
        return await _resume_all(args)
    prompt = None if args.prompt is None else await _read_prompt(args.prompt, args)
    if prompt is None and not await inventory.backlog(args.sandbox):
        err.line("It has no unfinished turn. Give it a prompt, or use `hutch chat`.")
        return 0
    return await _carry_out(*await starting.resume(args.sandbox, args), prompt, args)


async def _carry_out(agent: Agent, backlog: Backlog | None, prompt: str | None, args: Namespace) -> int:
    code = 0
    async with Sitting(agent, args) as sitting:
        unfinished = agent.last_turn
        # Queued at once, so that it is in the ledger while the earlier turns end.
        turn = agent.prompt(prompt, images=args.image) if prompt else None
        if args.detach:
            if turn and not backlog:
                await _begun(turn)
            _announce(agent, args)
            sitting.quiet = True
            background.leave()
        if backlog and unfinished:
            code = await sitting.catch_up(backlog, unfinished)
        if turn:
            code = await sitting.watch(turn)
    return code


async def _begun(turn: Turn) -> None:
    """By the time that `--detach` returns, other commands must find the turn."""
    async for _ in turn:
        return


def _announce(agent: Agent, args: Namespace) -> None:
    if not args.json:
        out.line(agent.sandbox_id)
        err.line((f"To watch it: {program()} logs -f {agent.sandbox_id}", DIM))


async def _resume_all(args: Namespace) -> int:
    parked = [info.id for info in await inventory.list_sandboxes() if info.state == "parked"]
    started = asyncio.Semaphore(0)
    failed = False

    async def finish(name: str) -> None:
        nonlocal failed
        try:
            try:
                agent = await Agent.resume(name)
            finally:
                started.release()
            async with Sitting(agent, args, quiet=True):
                if not args.json:
                    out.line(name)
                if agent.last_turn:
                    await agent.last_turn
        except HutchError as error:
            report(error, f"{name}: ")
            failed = True

    if not parked:
        err.line("No sandbox is parked.")
    async with asyncio.TaskGroup() as group:
        for name in parked:
            group.create_task(finish(name))
        for _ in parked:
            await started.acquire()
        if args.detach:
            background.leave(int(failed))
    return int(failed)


async def _read_prompt(given: str, args: Namespace) -> str:
    """A mistake in it is found before a sandbox is made for it."""
    if given == "-":
        with open(0, "rb", buffering=0, closefd=False) as stdin:
            content = bytearray()
            while len(content) <= MAX_MESSAGE and (chunk := await in_thread(lambda: stdin.read(1 << 20))):
                content += chunk
        given = content.decode(errors="surrogateescape").strip()
    if not given.strip():
        raise UsageError("the prompt is empty; give it as an argument, or on standard input")
    check_message(given)
    for path in args.image:
        encode_image(path)
    return given
