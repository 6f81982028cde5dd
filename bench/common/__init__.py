"""The deployment, the workload and the timing functions that the benchmarks share."""
