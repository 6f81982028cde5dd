"""Predicts what the scheduler would do, by running the real router and workers on a copy of its database."""
