"""hutch's benchmarks. Each module here is one section, with `async def run(rig)` that yields rows."""
