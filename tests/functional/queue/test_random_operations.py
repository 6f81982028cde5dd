"""Runs all operations in a seeded random order, and checks the guarantees after each step."""

from collections import Counter

import pytest

from harness.random_operations import CONFIG, RandomOperations

OPERATIONS = {"schedule", "submit", "gang", "preemptor", "cancel", "resize", "move", "confirm", "revert", "reschedule"}
EVENTS = {"no_valid_host", "over_quota", "victim", "held", "lapse", "timed_out"}


def run_sequence(cloud, seed, steps):
    operations = RandomOperations(cloud, seed)
    for _ in range(steps):
        operations.step()
    return +operations.seen


@pytest.mark.slow
def test_every_guarantee_holds_after_each_step(deploy):
    """Sequences are run until every kind of event has occurred."""
    seen = Counter()
    for seed in range(12):
        if seed < 2 or not seen.keys() >= OPERATIONS | EVENTS:
            seen += run_sequence(deploy(config=CONFIG), seed, 80)
    assert seen.keys() >= OPERATIONS | EVENTS


def test_every_guarantee_holds_on_each_database(deploy, database_url):
    assert run_sequence(deploy(database_url, config=CONFIG), 10, 50).keys() >= {"schedule", "submit"}
