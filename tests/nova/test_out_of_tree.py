"""Out-of-tree filters and weighers, with Nova's own client. Each pool of hosts is chosen by a trait."""

import contextlib
import json
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from nova import context, exception, objects
from out_of_tree import BLAZAR, FAILURE_DOMAIN, python_on_loopback

from stack import releases
from stack.clients import TOKEN, eventually
from stack.fleet import PROJECT, Aggregate, Host, Instance, uuid_of
from stack.rpc import SchedulerClient, request_spec, server_group
from stack.schedulers import stock_scheduler
from stack.shardsched_service import Shardsched

pytestmark = pytest.mark.skipif(
    releases.UNDER_TEST != releases.NEWEST, reason="only the newest nova-scheduler has the published filters installed"
)

OURS = "out_of_tree.classes"
OWN_FILTERS = ("ClosedHostsFilter", "FaultyFilter", "ExpressionFilter", "OnceFilter", "RebuildFilter")
FILTERS = ", ".join(("ComputeFilter", "BlazarFilter", "FailureDomainFilter", *OWN_FILTERS))
AVAILABLE = [
    *("nova.scheduler.filters.all_filters", BLAZAR, FAILURE_DOMAIN),
    *(f"{OURS}.{name}" for name in (*OWN_FILTERS, "SmallestFilter", "BrokenFilter")),
]
RAM = "nova.scheduler.weights.ram.RAMWeigher"
# A filter_all override or a weigher sees every host, so only the shard `priced` has them.
ALL_CLASSES = {"enabled_filters": f"{FILTERS}, SmallestFilter", "weight_classes": f"{RAM}, {OURS}.all_weighers"}
EXISTING, LEASE, OTHER_PROJECT = uuid_of("existing"), "lease-1", "7" * 32
SIZE = {"VCPU": 2, "MEMORY_MB": 2048, "DISK_GB": 20}


def pool(name, count, cell_of=lambda number: "cell1"):
    """Return hosts of which the first has the most RAM, by more than any test's servers use."""
    return [
        Host(
            f"{name}{number}",
            cell_of(number),
            resources={"VCPU": 64, "MEMORY_MB": 65536 * (count - number), "DISK_GB": 2000},
            traits=(f"CUSTOM_{name.upper()}",),
        )
        for number in range(count)
    ]


def names(name, numbers):
    return [f"{name}{number}" for number in numbers]


def spec_for(pool_name, *, fields=None, **hints):
    hints = {key: [value] for key, value in hints.items()}
    extra_specs = {f"trait:CUSTOM_{pool_name.upper()}": "required"}
    return request_spec(extra_specs=extra_specs, scheduler_hints=hints, **fields or {})


def in_group(pool_name, *hosts):
    group = server_group("soft-anti-affinity", hosts=hosts)
    return spec_for(pool_name, different_failure_domain="true", fields={"instance_group": group})


def rebuild(**hints):
    return spec_for(
        "few", _nova_check_type="rebuild", fields={"force_hosts": ["few1"], "force_nodes": ["few1"]}, **hints
    )


# Each case has a function that builds the spec, the number of instances, and the hosts that they get.
CASES = {
    "a plain boot avoids Blazar's hosts": (lambda: spec_for("many"), 1, ["many60"]),
    "a reservation gets its hosts": (lambda: spec_for("many", reservation=LEASE), 1, ["many147"]),
    "another project cannot use the reservation": (
        lambda: spec_for("many", reservation=LEASE, fields={"project_id": OTHER_PROJECT}),
        1,
        None,
    ),
    "only the worst host passes": (lambda: spec_for("many", passes="host.host == 'many146'"), 1, ["many146"]),
    "a member avoids its group's failure domain": (lambda: in_group("few", "few0"), 1, ["few2"]),
    "members get a failure domain each": (lambda: in_group("few"), 3, ["few0", "few2", "few4"]),
    "members get a failure domain each among many hosts": (lambda: in_group("many"), 2, ["many60", "many130"]),
    "there are too few failure domains": (lambda: in_group("few"), 5, None),
    "each instance sees the earlier ones' usage": (
        lambda: spec_for("few", passes="host.vcpus_used == 0"),
        3,
        ["few0", "few2", "few3"],
    ),
    "each instance sees the earlier members": (
        lambda: spec_for("few", passes="not host.instances", fields={"instance_group": server_group("soft-affinity")}),
        2,
        ["few0", "few2"],
    ),
    "a filter runs once per request": (lambda: spec_for("few", passes_once="not host.vcpus_used"), 2, ["few0", "few0"]),
    "a host that is asked late has passed the first instance's filters": (
        lambda: spec_for(
            "many",
            passes="not spec.instance_group.hosts or int(host.host[4:]) > 120",
            passes_once="not 100 <= int(host.host[4:]) <= 135",
            fields={"instance_group": server_group("soft-affinity")},
        ),
        2,
        ["many60", "many136"],
    ),
    "a host has its instances": (lambda: spec_for("few", passes=f"{EXISTING!r} in host.instances"), 1, ["few1"]),
    "a host has its service, cell and stats": (
        lambda: spec_for(
            "few",
            passes="servicegroup.API().service_is_up(host.service) and host.stats['num_instances'] == '1'"
            f" and host.cell_uuid == {uuid_of('cell1')!r} and host.hypervisor_type == 'QEMU'",
        ),
        1,
        ["few1"],
    ),
    "a class reads its option": (lambda: spec_for("few", passes="host.host > 'few6'"), 1, None),
    "a forced host skips the filters": (
        lambda: spec_for("few", passes="False", fields={"force_hosts": ["few7"]}),
        1,
        ["few7"],
    ),
    "a named host does not": (
        lambda: spec_for("few", fields={"requested_destination": objects.Destination(host="few7")}),
        1,
        None,
    ),
    "a rebuild skips most filters": (lambda: rebuild(passes="False"), 1, ["few1"]),
    "a rebuild runs the filters that ask for it": (lambda: rebuild(passes_rebuild="False"), 1, None),
    "filter_all sees every host": (lambda: spec_for("priced", smallest="3"), 1, ["priced117"]),
    "a weigher sees every host": (lambda: spec_for("priced", weight="host.host == 'priced110'"), 1, ["priced110"]),
    "an aggregate sets a weigher's multiplier": (
        lambda: spec_for("priced", weight="host.host in ('priced5', 'priced50')"),
        1,
        ["priced50"],
    ),
    "a weigher's bounds scale it": (
        lambda: spec_for("priced", bounded_weight="{'priced1': 5, 'priced2': 100}.get(host.host, 0)"),
        1,
        ["priced2"],
    ),
    "a weigher sees the earlier instances": (
        lambda: spec_for("priced", weight="-host.num_instances"),
        3,
        names("priced", range(3)),
    ),
}


@pytest.fixture(scope="module")
def seeded(fleet, tmp_path_factory):
    """The fleet with the operator's settings in nova.conf, and a client."""
    few = pool("few", 8)
    few[1].instances = [Instance(EXISTING, SIZE)]
    # The best host that passes is alone in its cell among the best, so its alternates must be looked for.
    many = pool("many", 150, lambda number: "cell2" if number in (60, 140, 141) else "cell1")
    fleet.seed(
        [*few, *many, *pool("priced", 120), *pool("tagged", 3)],
        [
            Aggregate("freepool", names("many", range(60))),
            Aggregate(
                LEASE, names("many", range(147, 150)), {"availability_zone": "blazar_1", "blazar:owner": PROJECT}
            ),
            *(Aggregate(f"rack{n}", names("few", (2 * n, 2 * n + 1)), {"failure_domain": str(n)}) for n in range(4)),
            Aggregate("east", names("many", range(60, 130)), {"failure_domain": "east"}),
            Aggregate("west", names("many", range(130, 140)), {"failure_domain": "west"}),
            Aggregate("north", names("many", range(140, 147)), {"failure_domain": "north"}),
            Aggregate("priced", names("priced", range(120)), {"shard": "priced"}),
            Aggregate("dear", ["priced5"], {"price_weight_multiplier": "0.1"}),
            Aggregate("tagged", names("tagged", range(3)), {"shard": "tagged"}),
        ],
    )
    original = fleet.nova_conf.read_text()
    fleet.nova_conf.write_text(original + operator_settings("few7"))
    with SchedulerClient(fleet) as client:
        yield SimpleNamespace(fleet=fleet, client=client, folder=tmp_path_factory.mktemp("classes"), conf=original)
    fleet.nova_conf.write_text(original)


def operator_settings(closed_hosts):
    available = "".join(f"available_filters = {path}\n" for path in AVAILABLE)
    lists = f"enabled_filters = {FILTERS}\nweight_classes = {RAM}\n"
    return f"[filter_scheduler]\n{available}{lists}[operator]\nclosed_hosts = {closed_hosts}\n"


def shardsched(seeded, python=sys.executable, **sections):
    settings = {
        "out_of_tree": {"python": python_on_loopback(python, seeded.folder), "timeout": 8},
        "router": {"routes": "priced, tagged"},
        "status": {"listen": "127.0.0.1:0"},
        "route:priced": {"traits": "CUSTOM_PRICED", "shard": "priced"},
        "route:tagged": {"traits": "CUSTOM_TAGGED", "shard": "tagged"},
        "shard:priced": ALL_CLASSES,
        "shard:tagged": {"enabled_filters": "ComputeFilter"},
    }
    return Shardsched(seeded.fleet, settings=settings | sections)


def select(seeded, spec, count=1):
    """Return each instance's host and alternates, or None for a refusal. The claims are released."""
    instances = [spec.instance_uuid, *(str(uuid.uuid4()) for _ in range(count - 1))]
    spec.num_instances = count
    try:
        selections = seeded.client.select(spec, instances)
    except exception.NoValidHost:
        return None
    for instance in instances if selections[0][0].allocation_request_version else ():
        seeded.fleet.placement.release(instance)
    return [[selection.service_host for selection in ranked] for ranked in selections]


def host_for(seeded, spec):
    return (selected := select(seeded, spec)) and selected[0][0]


def run_cases(seeded):
    return {name: select(seeded, build(), count) for name, (build, count, _) in CASES.items()}


@pytest.fixture(scope="module")
def stock_answers(seeded):
    with stock_scheduler(seeded.fleet, settings={"filter_scheduler": ALL_CLASSES}):
        answers = run_cases(seeded)
    chosen = {name: answer and [ranked[0] for ranked in answer] for name, answer in answers.items()}
    assert chosen == {name: hosts for name, (_, _, hosts) in CASES.items()}
    return answers


def process_of(seeded, scheduler):
    return psutil.Process(seeded.fleet.processes[scheduler.log.stem].pid)


def runner_processes(seeded, scheduler):
    return [each for each in process_of(seeded, scheduler).children(recursive=True) if is_runner(each)]


def is_runner(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(argument.endswith("runner/main.py") for argument in process.cmdline())
    return False


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def hang(seeded, callers, folder, count):
    """Start requests on which a class hangs. Return their futures and the ids of the hanging processes."""
    specs = [spec_for("few", fault="hang", folder=str(folder)) for _ in range(count)]
    futures = [callers.submit(select, seeded, spec) for spec in specs]
    eventually(lambda: len(list(folder.iterdir())) == count)
    return futures, [int(file.name) for file in folder.iterdir()]


class TestRunning:
    @pytest.fixture(scope="class")
    def scheduler(self, seeded, stock_answers):
        with shardsched(seeded) as running:
            yield running

    def test_the_hosts_and_alternates_are_those_of_stock(self, seeded, scheduler, stock_answers):
        assert run_cases(seeded) == stock_answers

    def test_filters_are_asked_about_only_the_best_hosts(self, seeded, scheduler):
        raises_for_the_worst = "host.host != 'many146' or 1 / 0"
        assert (
            host_for(seeded, spec_for("many", passes=f"host.host != 'many60' and ({raises_for_the_worst})")) == "many61"
        )

    def test_concurrent_requests_all_get_hosts_that_pass(self, seeded, scheduler):
        with ThreadPoolExecutor(16) as callers:
            answers = list(callers.map(lambda _: select(seeded, spec_for("many")), range(32)))
        assert {host for [ranked] in answers for host in ranked} <= set(names("many", range(60, 147)))

    def test_the_next_request_sees_a_change_to_an_aggregate(self, seeded, scheduler):
        def change(statement):
            with seeded.fleet.connect("api") as connection:
                connection.exec_driver_sql(statement)
            seeded.client.api.update_aggregates(context.get_admin_context(), [])

        assert host_for(seeded, spec_for("few")) == "few0"
        change(
            "INSERT INTO aggregate_hosts (host, aggregate_id) SELECT 'few0', id FROM aggregates WHERE name = 'freepool'"
        )
        assert host_for(seeded, spec_for("few")) == "few1"
        change("DELETE FROM aggregate_hosts WHERE host = 'few0' AND aggregate_id = 1")
        assert host_for(seeded, spec_for("few")) == "few0"

    def test_a_weigher_sees_what_a_compute_has_since_reported(self, seeded, scheduler):
        def weighed():
            return host_for(seeded, spec_for("priced", weight="host.num_io_ops == 7"))

        assert weighed() == "priced0"
        with seeded.fleet.connect("cell1") as connection:
            connection.exec_driver_sql(
                """UPDATE compute_nodes SET stats = '{"io_workload": "7"}' WHERE host = 'priced90'"""
            )
        eventually(lambda: weighed() == "priced90")

    @pytest.mark.parametrize(
        ("fault", "cause"),
        [
            ("raise", "RuntimeError: the licence server is down"),
            ("exit", "SystemExit: 3"),
            ("crash", "its process ended"),
        ],
    )
    def test_a_class_that_fails_fails_its_own_request_and_only_the_log_names_it(self, seeded, scheduler, fault, cause):
        spec = spec_for("few", fault=fault)
        with pytest.raises(exception.NoValidHost, match="The scheduler could not complete the request") as raised:
            seeded.client.select(spec)
        assert "FaultyFilter" not in str(raised.value)
        assert seeded.fleet.placement.allocations(spec.instance_uuid) == {}
        assert f"the plugin FaultyFilter failed: {cause}" in scheduler.log.read_text()
        assert host_for(seeded, spec_for("few")) == "few0"

    def test_a_weight_that_is_not_a_number_fails_its_request(self, seeded, scheduler):
        assert select(seeded, spec_for("priced", weight="float('nan')")) is None
        assert "plugin PriceWeigher failed: ValueError" in scheduler.log.read_text()

    def test_a_class_that_hangs_delays_no_other_request_and_its_process_ends(self, seeded, scheduler, tmp_path):
        with ThreadPoolExecutor(6) as callers:
            futures, pids = hang(seeded, callers, tmp_path, 6)
            assert host_for(seeded, spec_for("few")) == "few0"
            assert not any(future.done() for future in futures)
            assert [future.result() for future in futures] == [None] * 6
        assert "plugin FaultyFilter failed: it did not return within 8 s" in scheduler.log.read_text()
        eventually(lambda: not any(map(is_running, pids)))

    def test_a_class_may_print_and_log_but_gets_no_token_or_cell_url(self, seeded, scheduler):
        urls = {"transport_url": "rabbit://cell-broker-url/", "database_connection": "mysql://cell-database-url/"}
        destination = objects.Destination(cell=objects.CellMapping(uuid=uuid_of("cell1"), **urls))
        spec = spec_for("few", fault="print", fields={"requested_destination": destination})
        seeded.client.select(spec)
        log, ledger = scheduler.log.read_text(), scheduler.ledger_text()
        seeded.fleet.placement.release(spec.instance_uuid)
        assert f"{OURS}: The spec is RequestSpec(" in log
        assert "nova_object" not in ledger
        assert not [secret for secret in (TOKEN, "cell-broker-url", "cell-database-url") if secret in log + ledger]

    def test_killed_processes_are_replaced(self, seeded, scheduler):
        processes = runner_processes(seeded, scheduler)
        for process in processes:
            process.kill()
        eventually(lambda: not any(is_running(process.pid) for process in processes))
        assert host_for(seeded, spec_for("many")) == "many60"

    def test_a_worker_withdraws_while_it_cannot_restart_its_runner(self, seeded, scheduler):
        site, python = scheduler.status_client(), seeded.folder / "python-on-loopback"
        processes = runner_processes(seeded, scheduler)
        python.chmod(0o644)
        try:
            for process in processes:
                process.kill()
            eventually(lambda: site.fetch("/readyz").text == "no worker serves default, priced\n")
            assert "Cannot serve the shard priced: the plugin " in scheduler.log.read_text()
        finally:
            python.chmod(0o755)
        eventually(lambda: site.fetch("/readyz").status == 200, timeout=120)
        assert host_for(seeded, spec_for("many")) == "many60"

    def test_explain_shows_each_class_as_a_step(self, seeded, scheduler):
        with seeded.fleet.connect("api") as connection:
            columns = "name, flavorid, vcpus, memory_mb, root_gb, ephemeral_gb, swap, is_public"
            connection.exec_driver_sql(
                f"REPLACE INTO flavors ({columns}) VALUES ('plain', 'plain', 2, 2048, 20, 0, 0, 1)"
            )
        [explanation] = scheduler.rows("explain", "--flavor", "plain")
        left = {step["step"]: step["left"] for step in explanation["funnel"]}
        assert (left["shard"], left["BlazarFilter"], left["ClosedHostsFilter"], left["RebuildFilter"]) == (
            158,
            95,
            94,
            94,
        )
        assert explanation["best"][0]["host"] == "many60"

    def test_nova_check_asks_the_classes_about_a_stored_spec(self, seeded, scheduler):
        stored = spec_for("few", passes="'few1' not in spec.ignore_hosts", fields={"instance_uuid": EXISTING})
        with seeded.fleet.connect("api") as connection:
            values = (EXISTING, json.dumps(stored.obj_to_primitive()))
            connection.exec_driver_sql("REPLACE INTO request_specs (instance_uuid, spec) VALUES (%s, %s)", values)
        [finding] = scheduler.rows("nova", "check", status=1)
        assert finding["problem"] == "cannot_evacuate"
        assert "ExpressionFilter removed the last 6 hosts" in finding["detail"]

    def test_capacity_says_that_it_leaves_the_classes_out(self, scheduler):
        done = scheduler.run("capacity", "--flavor", "plain")
        assert done.returncode == 0, done.stderr
        assert "BlazarFilter" in done.stderr

    def test_an_aggregate_enables_a_class_for_its_shard(self, seeded, scheduler):
        def set_weighers(value):
            with seeded.fleet.connect("api") as connection:
                connection.exec_driver_sql(
                    "REPLACE INTO aggregate_metadata (aggregate_id, `key`, value) "
                    "SELECT id, 'conf:weight_classes', %s FROM aggregates WHERE name = 'tagged'",
                    (value,),
                )
            seeded.client.api.update_aggregates(context.get_admin_context(), [])

        def weighed():
            return host_for(seeded, spec_for("tagged", weight="host.host == 'tagged2'"))

        assert weighed() == "tagged0"
        set_weighers(f"{OURS}.PriceWeigher")
        assert weighed() == "tagged2"
        set_weighers("os.abort")
        assert weighed() == "tagged2"
        assert "os.abort failed to load: TypeError: an aggregate's conf:weight_classes" in scheduler.log.read_text()

    @pytest.mark.slow
    def test_sighup_applies_a_classs_changed_option_and_ends_the_old_processes(self, seeded, scheduler):
        old = runner_processes(seeded, scheduler)
        seeded.fleet.nova_conf.write_text(seeded.conf + operator_settings("few0"))
        try:
            process_of(seeded, scheduler).send_signal(signal.SIGHUP)
            eventually(lambda: host_for(seeded, spec_for("few")) == "few1", timeout=120)
            eventually(lambda: not any(is_running(process.pid) for process in old), timeout=120)
            assert not any(map(is_runner, process_of(seeded, scheduler).children()))
        finally:
            seeded.fleet.nova_conf.write_text(seeded.conf + operator_settings("few7"))

    @pytest.mark.slow
    def test_a_hanging_class_ends_with_its_killed_worker(self, seeded, scheduler, tmp_path):
        with ThreadPoolExecutor(1) as callers:
            _, [pid] = hang(seeded, callers, tmp_path, 1)
            worker = psutil.Process(pid).parent().parent()
            processes = worker.children(recursive=True)
            worker.kill()
            eventually(lambda: not any(is_running(process.pid) for process in processes), timeout=6)


def test_the_classes_run_under_the_oldest_novas_python(seeded, stock_answers):
    with shardsched(seeded, releases.python_of(releases.OLDEST)):
        assert run_cases(seeded) == stock_answers


def test_a_class_that_cannot_load_is_named_and_no_router_starts(seeded):
    scheduler = shardsched(seeded, **{"shard:priced": {"enabled_filters": "BlazarFilter, BrokenFilter"}})
    cause = "the plugin BrokenFilter failed to load: RuntimeError: no licence file"
    problems = [row for row in scheduler.rows("config", "check", status=2) if row.get("severity") == "error"]
    assert [(row["file"], row["message"]) for row in problems] == [("shard priced", cause)]
    served = scheduler.run("serve")
    assert served.returncode == 2
    assert cause in served.stderr
