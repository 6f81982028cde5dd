"""Runs filters and weighers that were written for nova-scheduler, in processes that import the cloud's Nova."""
