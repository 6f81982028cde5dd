"""Commands that predict what the scheduler would do, using a copy of its database."""
