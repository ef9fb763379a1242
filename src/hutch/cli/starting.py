"""The options that say which sandbox a command is to own, and getting it."""

from __future__ import annotations

from argparse import Namespace

from hutch import inventory
from hutch.agent.front import Agent
from hutch.cli.arguments import JSON, REBUILD, VERBOSE, Argument, flag
from hutch.cli.progress import Steps
from hutch.cli.specs import find_spec
from hutch.errors import UsageError
from hutch.inventory import Backlog
from hutch.ledger import open_ledger
from hutch.ledger.rows import Json
from hutch.spec import validate_spec
from hutch.spec.checking import check
from hutch.spec.network import allowing
from hutch.threads import in_thread

TAKEOVER = flag("--takeover", help="take the sandbox from the process that owns it")
ALLOW = Argument(
    "--allow", metavar="HOST", action="append", default=[], help="let the sandbox reach this host as well"
)
NEW_SANDBOX = (
    Argument(
        "-w", "--workspace", metavar="DIR", help="a folder or git URL to copy in; `apply` brings work back"
    ),
    Argument("--key", help="a name of your own; the sandbox that has it is used, if there is one"),
    flag("--rm", help="delete the sandbox at the end; its log and its changes are kept"),
    ALLOW,
    REBUILD,
    TAKEOVER,
)
DISPLAY = (VERBOSE, JSON)


async def load(name: str, args: Namespace) -> tuple[Agent, Backlog | None]:
    """A new sandbox, or the one with the key. With it come any turns that it has yet to finish."""
    spec = find_spec(name)
    if args.allow:
        spec = _allowing((await in_thread(lambda: check(find_spec(name)))).spec.to_dict(), args.allow)
    if args.key is None and args.takeover:
        raise UsageError("--takeover needs --key, as a new sandbox has no owner")
    with Steps() as steps:
        options = {"rebuild": args.rebuild, "workspace": args.workspace, "on_progress": steps}
        if args.key is None:
            return await Agent.load(spec, **options), None
        known = await open_ledger().with_key(args.key)
        backlog = await inventory.backlog(known.id) if known else None
        return await Agent.open(spec, key=args.key, takeover=args.takeover, **options), backlog


async def resume(name: str, args: Namespace) -> tuple[Agent, Backlog | None]:
    backlog = await inventory.backlog(name)
    spec = _allowing((await open_ledger().find(name)).facts["spec"], args.allow) if args.allow else None
    return await Agent.resume(name, spec=spec, takeover=args.takeover), backlog


def _allowing(spec: Json, hosts: list[str]) -> Json:
    return {**spec, "network": allowing(validate_spec(spec).network, hosts)}
