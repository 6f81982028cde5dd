"""Snapshots of host labels stay fixed, and a new host does not make them copy the fleet."""

import random
from collections import Counter

from shardsched.model.labels.host_labels import HostLabels
from shardsched.model.labels.topology_counts import TopologyCounts


def test_a_new_host_does_not_copy_the_index():
    before = HostLabels().with_labels({f"h{number}": {"rack": "r1"} for number in range(1000)})
    index = before.domains("rack")
    after = before.with_labels({"new": {"rack": "r2"}})
    assert after.domains("rack") is index
    assert (before.labels("new"), after.labels("new")) == ({}, {"rack": "r2"})


def test_each_snapshot_counts_under_its_own_labels():
    rng, snapshots = random.Random(1), [(HostLabels(), {})]
    for _ in range(200):
        snapshot, labels_by_host = snapshots[-1]
        snapshot.domains("rack")
        update = {f"h{rng.randrange(60)}": rng.choice([{}, {"rack": "r1"}, {"rack": "r2"}])}
        snapshots.append((snapshot.with_labels(update), labels_by_host | update))
    for snapshot, labels_by_host in snapshots:
        counts = TopologyCounts(snapshot).members("group", dict.fromkeys(labels_by_host, 1), "rack")
        assert counts.by_domain == Counter(labels["rack"] for labels in labels_by_host.values() if labels)
