"""Servers, deployments, workloads and reference implementations that the tests and the benchmarks share."""
