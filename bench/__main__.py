"""Time hutch beside bare Docker and its peers. docs/performance.md has the method."""

import argparse
import ast
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from bench.harness import report, rig
from bench.harness.report import Outcome
from bench.harness.rows import COLUMNS, Row
from bench.harness.stopwatch import Stopwatch

FOLDER = Path(__file__).parent
FIRST = ["load", "pool", "command", "build", "exec", "files", "turn", "fleet"]
ON_REQUEST = ["cluster"]
# Long enough for a first run, which builds the peers' images.
SECTION_TIMEOUT = 900
LINE = "{:<56} {:>14}  {:<44} {:>7}  {:<16} {}"


def sections() -> list[str]:
    found = sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))
    return sorted(found, key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST))


def show(cells: tuple[str, ...]) -> None:
    print(LINE.format(*(cell.replace("`", "") for cell in cells)).rstrip(), flush=True)


async def run_section(name: str, quick: bool) -> Outcome:
    """In a process of its own, so that it neither inherits another's memory nor takes the others down."""
    title = ast.get_docstring(ast.parse((FOLDER / f"{name}.py").read_bytes())).splitlines()[0].rstrip(".")
    print(f"\n{name}: {title}", flush=True)
    rows = []
    with tempfile.TemporaryDirectory(prefix="hutch-bench-") as folder, Stopwatch() as watch:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "bench.harness.rig", name, folder, *(["--quick"] if quick else [])),
            stdout=asyncio.subprocess.PIPE,
            env=rig.environment(Path(folder)),
            cwd=FOLDER.parent,
            start_new_session=True,  # so that it can be ended along with all that it started
        )
        try:
            async with asyncio.timeout(SECTION_TIMEOUT):
                async for line in process.stdout:
                    rows.append(Row(**json.loads(line)))
                    show(rows[-1].cells())
                await process.wait()
        except TimeoutError:
            print(f"{name} did not end within {SECTION_TIMEOUT} s", file=sys.stderr)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            await rig.clear_away(Path(folder))
    print(f"({'FAILED after ' if process.returncode else ''}{watch.seconds:.0f} s)")
    return Outcome(title, rows, process.returncode == 0)


async def main() -> str | None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SECTION", help=f"any of: {' '.join(sections())}")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--quick", action="store_true", help="tiny sizes, to see that the sections work")
    mode.add_argument("--write", action="store_true", help="put the results in docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.names) - set(sections()):
        parser.error(f"no section is named {min(unknown)}; choose from {', '.join(sections())}")

    machine = await report.describe_machine()
    print(machine, end="\n\n")
    show(COLUMNS)
    outcomes = {}
    for name in options.names or [name for name in sections() if name not in ON_REQUEST]:
        outcomes[name] = await run_section(name, options.quick)
        if options.write:
            report.write(outcomes, machine, sections())
    failed = [name for name, outcome in outcomes.items() if not outcome.complete]
    return f"\nfailed: {' '.join(failed)}" if failed else None


try:
    sys.exit(asyncio.run(main()))
except KeyboardInterrupt:
    sys.exit(130)
