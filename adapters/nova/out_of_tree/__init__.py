"""Runs filters and weighers that were written for nova-scheduler, in separate processes that import the cloud's Nova."""
