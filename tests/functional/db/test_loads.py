"""Samples are stored apart from the nodes, on every database."""

import sqlalchemy as sa

from harness.deployments import host, hosts_of, request, wait_until
from shardsched.db import schema
from shardsched.db.nodes import changelog


def test_a_sample_reaches_a_running_worker_and_changes_nothing_that_a_claim_checks(deploy, database_url):
    cloud = deploy(database_url, config="[filter_scheduler]\nenabled_filters = LoadFilter\n")
    cloud.client.report({"hosts": [host("a")]})
    assert hosts_of(cloud.client.schedule(request("x"))) == ["a"]

    def claim_state(connection):
        tables = [connection.execute(sa.select(table)).all() for table in (schema.nodes, schema.fleet)]
        return tables, changelog.all_heads(connection)

    before = cloud.ledger._database.read(claim_state)
    for cpus in (1, 8):
        cloud.client.report({"load": [{"host": "a", "cpus": cpus, "memory_mb": 1, "instances": {"gone": {"cpus": 1}}}]})
    assert cloud.ledger._database.read(claim_state) == before
    [record] = cloud.ledger.loads.read_all().values()
    assert (record.load.total.latest.cpus, list(record.history.instances)) == (8, ["x"])
    wait_until(lambda: not cloud.client.explain(request("y")).fits, "the worker to read the sample")
    assert cloud.ledger.loads.coverage() == {"default": (1, 0, 0)}

    cloud.run_sql(schema.node_loads.update().values(expires_at=schema.node_loads.c.expires_at - 400))
    cloud.ledger.clean_up("default")
    assert cloud.ledger.loads.coverage() == {"default": (0, 1, 0)}
    cloud.run_sql(schema.node_loads.update().values(expires_at=0))
    cloud.ledger.clean_up("default")
    assert cloud.ledger.loads.coverage() == {"default": (0, 0, 1)}
