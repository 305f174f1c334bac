"""Generated hard problems, judged in high precision. Run `python -m benchmarks.stress --help`."""
