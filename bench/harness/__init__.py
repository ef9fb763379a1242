"""What the sections share: the rig, the stopwatch, the baselines and the report."""
