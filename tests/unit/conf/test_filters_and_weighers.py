"""Tests the configuration of each shard's filters and weighers."""

import pytest

from shardsched.conf.rules import check_conf_metadata, resolve
from shardsched.conf.settings import RuleOptionValue
from shardsched.model.errors import InvalidInput
from shardsched.model.hosts.inventory import Aggregate, Inventory


@pytest.fixture
def rules_of(load):
    return lambda content, *aggregates: resolve(load(content).settings.rules, "ssd", aggregates)


def aggregate(name, shard="ssd", **overrides):
    return Aggregate(name, metadata={"shard": shard} | {f"conf:{key}": text for key, text in overrides.items()})


def test_the_defaults_are_novas(rules_of):
    rules = rules_of("").rules
    assert rules.filters == (
        *("ComputeFilter", "ComputeCapabilitiesFilter", "ImagePropertiesFilter"),
        *("ServerGroupAntiAffinityFilter", "ServerGroupAffinityFilter"),
    )
    assert {"RAMWeigher", "CPUWeigher", "DiskWeigher", "ServerGroupSoftAntiAffinityWeigher"} < set(rules.weighers)
    assert (rules.max_alternates, rules.host_subset_size, rules.random_seed) == (2, 1, None)
    assert (rules.options["ram_weight_multiplier"], rules.options["max_instances_per_host"]) == (1.0, 50)


def test_aggregate_metadata_overrides_the_shard_section_which_overrides_the_common_section(rules_of):
    resolved = rules_of(
        "[shard:ssd]\nram_weight_multiplier = 2\ncpu_weight_multiplier = 2\nrandom_seed = 0\n"
        "[filter_scheduler]\nram_weight_multiplier = 5\ncpu_weight_multiplier = 5\ndisk_weight_multiplier = 5\n"
        "[shard:other]\ndisk_weight_multiplier = 9\n[scheduler]\nmax_attempts = 1",
        aggregate("fast", ram_weight_multiplier="-3", enabled_filters="AllHostsFilter"),
        aggregate("elsewhere", shard="other", ram_weight_multiplier="9", cpu_weight_multiplier="bad"),
    )
    assert [resolved.settings[f"{stem}_weight_multiplier"] for stem in ("ram", "cpu", "disk", "num_instances")] == [
        RuleOptionValue(-3, "aggregate 'fast'"),
        RuleOptionValue(2, "[shard:ssd] in s.conf:3"),
        RuleOptionValue(5, "[filter_scheduler] in s.conf:8"),
        RuleOptionValue(0, "default"),
    ]
    rules = resolved.rules
    assert (rules.filters, rules.max_alternates, rules.random_seed) == (("AllHostsFilter",), 0, 0)
    assert (rules.options["ram_weight_multiplier"], resolved.warnings) == (-3, ())


def test_the_first_valid_aggregate_by_name_wins_a_disagreement(rules_of):
    values = {"d": "2.0", "c": "3", "b": "2", "a": "nan"}
    resolved = rules_of("", *(aggregate(name, ram_weight_multiplier=text) for name, text in values.items()))
    assert resolved.settings["ram_weight_multiplier"] == RuleOptionValue(2, "aggregate 'b'")
    ignored, disagreement = resolved.warnings
    assert "on aggregate 'a' is ignored" in ignored
    assert "aggregate 'b' and aggregate 'c' disagree" in disagreement


@pytest.mark.parametrize(
    ("key", "text", "says"),
    [
        ("conf:ram_weight_multipler", "1", "did you mean 'conf:ram_weight_multiplier'?"),
        ("Conf: ram_weight_multiplier", "1", "did you mean 'conf:ram_weight_multiplier'?"),
        ("conf:transport_url", "x", "metadata can set only their options"),
        ("conf:ram_weight_multiplier", "inf", "a finite number"),
        ("conf:host_subset_size", "", "is empty"),
        ("conf:weight_classes", "RamWeigher", "did you mean 'RAMWeigher'?"),
    ],
)
def test_a_bad_override_is_refused_at_load_and_ignored_at_run_time(rules_of, key, text, says):
    bad = Aggregate("bad", metadata={"shard": "ssd", key: text})
    with pytest.raises(InvalidInput) as raised:
        check_conf_metadata(Inventory(aggregates=(aggregate("good", max_attempts="5"), bad)))
    assert raised.value.path == ("aggregates", 1, "metadata", key)
    assert says in raised.value.cause
    resolved = rules_of("", bad)
    assert resolved.rules == rules_of("").rules
    assert says in resolved.warnings[0]


def test_an_override_needs_a_shard():
    with pytest.raises(InvalidInput, match="names no shard"):
        check_conf_metadata(Inventory(aggregates=(Aggregate("a", metadata={"conf:host_subset_size": "2"}),)))


def test_novas_dotted_paths_name_the_same_plugins(rules_of):
    rules = rules_of("""
        [filter_scheduler]
        enabled_filters = nova.scheduler.filters.compute_filter.ComputeFilter
        weight_classes = nova.scheduler.weights.cpu.CPUWeigher, RAMWeigher, CPUWeigher
    """).rules
    assert (rules.filters, rules.weighers) == (("ComputeFilter",), ("CPUWeigher", "RAMWeigher"))


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("enabled_filters = computefilter", ["did you mean 'ComputeFilter'?"]),
        ("enabled_filters = ComputeFilter AllHostsFilter", ["with commas"]),
        ("enabled_filters = RAMWeigher, RetryFilter", ["move it to weight_classes", "RetryFilter is not needed"]),
        ("weight_classes = acme.RAMWeigher", ["no weigher named 'acme.RAMWeigher'"]),
    ],
)
def test_a_wrong_plugin_name_is_an_error(problems, line, says):
    (problem,) = problems(f"[shard:a]\n{line}")
    assert [part for part in says if part in problem.message] == says


def test_installing_plugins_changes_nothing_until_they_are_named(install, rules_of, problems):
    before = rules_of("").rules
    install(
        "[shardsched.weighers]\nRack = extra:Rack\nPCIWeigher = extra:Rack\nAClash = extra:Clash\nLost = extra:Lost",
        """
        class Rack:
            options = (Option("racks", list, ["r1"], "Racks."), Option("strict", bool, False, "Strictness."))
        class Clash:
            options = (Option("ram_weight_multiplier", str, "x", "Something else."),)
        """,
    )
    after = rules_of("").rules
    assert (after.weighers, after.options) == (before.weighers, before.options | {"racks": ("r1",), "strict": False})
    named = rules_of("[shard:ssd]\nweight_classes = all_weighers, Rack\nracks = a, b", aggregate("a", strict="yes"))
    assert named.rules.weighers == (*(name for name in before.weighers if name != "StartupTimeWeigher"), "Rack")
    assert (named.rules.options["racks"], named.rules.options["strict"]) == (("a", "b"), True)
    assert "Lost failed to load (AttributeError" in problems("[shard:a]\nweight_classes = Lost")[0].message
    assert "already declared differently" in problems("[shard:a]\nweight_classes = AClash")[0].message
