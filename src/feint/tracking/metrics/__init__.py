"""The benchmarks' scores."""
