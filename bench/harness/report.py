"""Writes the results into docs/performance.md. They are kept in results.json, so a section can be redone."""

import dataclasses
import datetime
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

from bench.harness import chart
from bench.harness.programs import docker
from bench.harness.rows import COLUMNS, Row

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench/results.json"
PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/performance.svg"
PLACE = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


@dataclasses.dataclass
class Outcome:
    title: str
    rows: list[Row]
    complete: bool


async def describe_machine() -> str:
    facts = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    processor = next(iter(re.findall(r"model name\s*: (.+)", facts)), platform.machine())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    engine = await docker("info", "--format={{.ServerVersion}} ({{.Driver}})")
    return (
        f"{datetime.date.today()}: {os.cpu_count()} cores of {processor}, "
        f"{memory:.0f} GiB, {platform.system()} {platform.release().partition('-')[0]}, Docker {engine}, "
        f"Python {platform.python_version()}"
    )


def write(outcomes: dict[str, Outcome], machine: str, order: list[str]) -> None:
    kept = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    kept |= {name: {"machine": machine, **dataclasses.asdict(outcome)} for name, outcome in outcomes.items()}
    kept = {name: kept[name] for name in order if name in kept}
    RESULTS.write_text(json.dumps(kept, indent=1) + "\n")

    rows = [Row(**row) for section in kept.values() for row in section["rows"]]
    judged = [row.met for row in rows if row.target]
    machines = " and on ".join(dict.fromkeys(section["machine"] for section in kept.values()))
    blocks = [
        f"Measured on {machines}. {sum(judged)} of {len(judged)} targets are met.",
        f"![hutch beside each baseline]({CHART.name})",
        *(_table(name, section) for name, section in kept.items()),
    ]
    CHART.write_text(chart.draw(rows), encoding="utf-8")
    page = PLACE.sub(lambda _: "\n" + "\n\n".join(blocks) + "\n\n", PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")


def _table(name: str, section: dict[str, Any]) -> str:
    cells = [COLUMNS, ["---"] * len(COLUMNS), *(Row(**row).cells() for row in section["rows"])]
    table = ["| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in cells]
    failure = [] if section["complete"] else ["", "This section failed before its end."]
    return "\n".join([f"### {section['title']} (`{name}`)", "", *table, *failure])
