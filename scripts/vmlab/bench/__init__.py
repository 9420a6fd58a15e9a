"""The benchmark. Each part adds samples to one set of results."""
