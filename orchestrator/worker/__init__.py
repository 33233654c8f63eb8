"""The claim loop, one job's run, and the upkeep duties."""
