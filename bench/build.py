"""Building a snapshot."""

import os
import statistics

from bench.harness import bare
from bench.harness.peers import PI, docker_build
from bench.harness.programs import docker, hutch
from bench.harness.rows import Row, at_most
from bench.harness.stopwatch import Stopwatch, race, timed
from hutch import Agent
from hutch.settings import load_settings

INSTALL_PI = f"npm install --global --no-audit --no-fund {PI.package}@{PI.version} && rm -r ~/.npm"
# What hutch's first layer adds to an image that lacks it.
INSTALL_TOOLS = (
    "has() { command -v $1 >/dev/null; };"
    " tools=$(has rg || echo ripgrep; has pip || echo python3-pip python3-venv);"
    ' [ -z "$tools" ] || { apt-get update -qq && apt-get install -qq -y --no-install-recommends $tools &&'
    " apt-get clean && rm -r /var/lib/apt/lists/*; }"
)
STEPS = [f"echo {number} >/etc/step-{number}" for number in range(5)]


async def run(rig):
    # A base with an id of its own has nothing cached, and every layer on it inherits the label.
    base = await docker(
        "build", "--quiet", "-", input=f"FROM {load_settings().base_image}\nLABEL {rig.label}"
    )

    def keys(steps):
        return {"image": base, "setup": [{"name": "Step", "run": step} for step in steps]}

    with Stopwatch() as theirs:
        plain = await docker_build([INSTALL_TOOLS, INSTALL_PI, *STEPS], base)
    with Stopwatch() as ours:
        await hutch("build", rig.spec_file(**keys(STEPS)))
    image = await rig.snapshot(**keys(STEPS))
    yield Row("cold build: Pi and five steps", ours.seconds, "`docker build`", theirs.seconds, at_most(1.1))
    floor, *sizes = map(int, (await docker("inspect", "--format={{.Size}}", base, image, plain)).split())
    added = [(size - floor) / 1e6 for size in sizes]
    yield Row("its size, above the base image", added[0], "`docker build`", added[1], at_most(1), "MB")

    step_times = []

    def note(progress):
        if progress.status == "done" and progress.step.startswith("setup"):
            step_times.append(progress.seconds)

    def load_edited():
        edited = keys([*STEPS[:-1], f"echo {os.urandom(4).hex()} >/etc/edited"])
        return Agent.load(rig.spec(**edited), on_progress=note)

    contenders = {"edited": timed(load_edited, Agent.close), "bare": bare.start(rig, image)}
    took = await race(contenders, rig.rounds(3), warm_up=False)
    yield Row("load after editing the last step, an `echo`", took["edited"], bare.NAME, took["bare"])
    rest = took["edited"] - statistics.median(step_times)
    yield Row("load after an edit, less the step's reported time", rest, bare.NAME, took["bare"], at_most(3))
