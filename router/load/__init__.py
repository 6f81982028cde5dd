"""Reads the measured CPU and memory load of hosts from Prometheus, and stores it in the scheduler's database."""
