"""A selector is searched, stored and locked by its rarest label, wherever that label is written."""

import contextlib

import pytest
import sqlalchemy as sa

from harness.deployments import host, hosts_of, request, shard
from shardsched.api.validation.requests import parse_request
from shardsched.cli.wiring import build_database
from shardsched.db import schema
from shardsched.db.affinity import label_index
from shardsched.model.labels import topology_counts
from shardsched.model.labels.topology_counts import LabelIndex, label_set_of, required_anti_affinity

APPS = 12
SELECTORS = ["app=a{0},env=prod", "env=prod,app=a{0}", "env in (prod,test),only-{0}"]


def member(name, app, selector, **fields):
    labels = {"app": f"a{app}", "env": "prod", f"only-{app}": ""}
    return request(name, labels=labels, anti_affinity=[{"selector": selector.format(app), "over": "rack"}], **fields)


def test_a_rule_reads_and_locks_only_its_own_app(deploy, database_url, monkeypatch):
    # The common label is then over the limit up to which rows are counted.
    monkeypatch.setattr(label_index, "_COUNTED_AT_ONCE", 8)
    cloud = deploy(database_url)
    hosts = [host(name, vcpu=100, labels={"rack": name[0]}) for name in ("a1", "a2", "b1")]
    cloud.client.report({"hosts": hosts, "aggregates": [shard("other", ["a2"])]})
    with contextlib.closing(build_database(cloud.loaded.settings)) as database:

        def lock_counts():
            query = sa.select(schema.scopes.c.key, schema.scopes.c.turns)
            return dict(database.read(lambda connection: connection.execute(query).all()))

        for project, selector in enumerate(SELECTORS):
            fields = {"selector": selector, "project": f"p{project}"}
            cloud.client.schedule_many([member(f"old-{project}-{n}", n, host="a2", **fields) for n in range(APPS)])
            new = parse_request(member(f"new-{project}", 3, **fields))
            arguments = required_anti_affinity(new), [label_set_of(new)]
            found = database.read(lambda connection, it=arguments: label_index.find_label_sets(connection, *it))
            assert list(found.values()) == [label_set_of(new)]

            before = lock_counts()
            assert hosts_of(cloud.client.schedule(member(f"new-{project}", 3, **fields))) == ["b1"]
            locked = [key for key, count in lock_counts().items() if count != before.get(key)]
            common = label_index._tag_key("has", (f"p{project}", "env", "prod"))
            assert label_index._child_key(common, "other") in before.keys() - locked


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("terms_first", [True, False])
def test_the_index_in_memory_tries_few_pairs(selector, terms_first, monkeypatch):
    requests = [parse_request(member("vm", app, selector)) for app in range(100)]
    pairs = [(required_anti_affinity(each)[0], label_set_of(each)) for each in requests]
    index = LabelIndex(term for term, _ in pairs) if terms_first else LabelIndex()
    for term, label_set in pairs:
        index.add_label_set(label_set)
        index.add_term(term)
    tried, matches = [], topology_counts.matches_term
    monkeypatch.setattr(topology_counts, "matches_term", lambda *pair: tried.append(pair) or matches(*pair))
    for term, label_set in pairs:
        assert (index.terms_matching(label_set), list(index.label_sets_matching(term))) == ([term], [label_set])
    assert len(tried) < 5 * len(pairs)
