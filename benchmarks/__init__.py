"""Speed measurements. `docs/benchmarks.md` gives the method and the commands."""
