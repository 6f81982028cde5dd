"""Every operation in a seeded mix, with the promises checked after each step."""

from collections import Counter

from harness.story import CONFIG, Story

DONE = {"schedule", "submit", "gang", "preemptor", "cancel", "resize", "move", "confirm", "revert", "reschedule"}
MET = {"no_valid_host", "over_quota", "victim", "held", "lapse", "timed_out"}


def told(cloud, seed, steps):
    story = Story(cloud, seed)
    for _ in range(steps):
        story.step()
    return +story.seen


def test_every_promise_holds_after_each_step(deploy):
    """Stories are told until everything has happened in one."""
    seen = Counter()
    for seed in range(12):
        if seed < 2 or not seen.keys() >= DONE | MET:
            seen += told(deploy(config=CONFIG), seed, 80)
    assert seen.keys() >= DONE | MET


def test_and_on_each_database(deploy, database_url):
    assert told(deploy(database_url, config=CONFIG), 10, 50).keys() >= {"schedule", "submit"}
