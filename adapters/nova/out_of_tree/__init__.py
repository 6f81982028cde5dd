"""Runs filters and weighers that were written for nova-scheduler, in processes that have the cloud's Nova."""
