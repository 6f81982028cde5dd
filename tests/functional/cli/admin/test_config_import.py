"""Tests `config import`, and the checks of profiles in `config check`."""

import json
import textwrap
from pathlib import Path

import pytest

HEAD = "apiVersion: kubescheduler.config.k8s.io/v1\nkind: KubeSchedulerConfiguration\n"
SAMPLE = (Path(__file__).resolve().parents[4] / "etc" / "kube-scheduler.yaml").read_text()
POLICY = {
    "kind": "Policy",
    "apiVersion": "v1",
    "predicates": [{"name": "PodFitsResources"}, {"name": "NoDiskConflict"}],
    "priorities": [
        {"name": "MostRequestedPriority", "weight": 4},
        {"name": "SelectorSpreadPriority", "weight": 1},
        {
            "name": "Curve",
            "weight": 2,
            "argument": {
                "requestedToCapacityRatioArguments": {"shape": [{"score": 3}, {"utilization": 80, "score": 9}]}
            },
        },
    ],
    "extenders": [
        {"urlPrefix": "http://127.0.0.1:1/$x", "BindVerb": "bind", "enableHttps": False, "httpTimeout": 1500000000},
        {"urlPrefix": "http://127.0.0.1:2", "filterVerb": "filter"},
    ],
    "hardPodAffinitySymmetricWeight": 10,
}


def imported(run, text):
    ran = run("config import --format json", file=text)
    assert ran.status == 0, ran.err
    sections = {row["section"]: row["options"] for row in ran.rows if "section" in row}
    return sections, "\n".join(row.get("not_carried_over", "") for row in ran.rows)


def test_imported_profiles_pass_the_check_and_place_as_they_did_in_kubernetes(run, fleet, tmp_path):
    ran = run("config import", file=SAMPLE)
    assert (ran.status, "not everything was carried over" in ran.err) == (0, True)
    assert "percentageOfNodesToScore: every host is scored" in ran.out
    (tmp_path / "shardsched.conf").write_text(ran.out)
    check = run("config check")
    assert (check.status, "Profile bin-packing" in check.out) == (0, True)
    sent = {"resources": {"VCPU": 2, "MEMORY_MB": 4096}}
    both = [{"instances": ["spread"], **sent}, {"instances": ["packed"], "profile": "bin-packing", **sent}]
    assert "Shard default, profile bin-packing" in run("explain", file=both).out
    assert [row["placements"][0]["host"] for row in run("schedule -f json", file=both).rows] == ["large", "small"]


def test_weights_and_arguments_are_imported_and_unsupported_settings_are_reported(run):
    sections, left = imported(run, SAMPLE + "podMaxBackoffSeconds: 3\n")
    usual, packing = sections["profile:default-scheduler"], sections["profile:bin-packing"]
    assert sections["filter_scheduler"] == {"profile": "default-scheduler"}
    assert (usual["taint_toleration_weight_multiplier"], usual["spread_weight_multiplier"]) == ("3", "2")
    assert (packing["most_allocated_weight_multiplier"], packing["spread_weight_multiplier"]) == ("5", "0")
    assert packing["allocation_resources"] == "VCPU:1, MEMORY_MB:1, VGPU:3"
    assert "Balanced" in usual["weight_classes"]
    assert "Balanced" not in packing["weight_classes"]
    assert (usual["extender_timeout"], usual["extender_managed_resources"]) == ("2.5", "VGPU:nvidia.com/gpu")
    assert [name for name in ("Coscheduling", "preemptVerb", "podMaxBackoffSeconds") if name not in left] == []


@pytest.mark.parametrize(
    ("plugins", "weighers", "taints"),
    [
        ("{score: {disabled: [{name: '*'}], enabled: [{name: NodeResourcesFit}]}}", "LeastAllocatedWeigher", "0"),
        ("{multiPoint: {disabled: [{name: '*'}], enabled: [{name: TaintToleration, weight: 7}]}}", "", "7"),
        ("{multiPoint: {disabled: [{name: '*'}]}, score: {enabled: [{name: TaintToleration}]}}", "", "1"),
    ],
)
def test_the_lists_of_plugins_combine_as_in_kubernetes(run, plugins, weighers, taints):
    profile = imported(run, f"{HEAD}profiles:\n- plugins: {plugins}\n")[0]["profile:default-scheduler"]
    assert (profile["weight_classes"], profile["taint_toleration_weight_multiplier"]) == (weighers, taints)


def test_a_policy_is_read_bare_or_from_a_config_map(run, tmp_path):
    text = json.dumps(POLICY, indent=1)
    sections, left = imported(run, text)
    wrapped = f"kind: ServiceAccount\n---\nkind: ConfigMap\ndata:\n  policy.cfg: |\n{textwrap.indent(text, '    ')}\n"
    assert imported(run, wrapped) == (sections, left)
    profile = sections["profile:default-scheduler"]
    assert profile["weight_classes"] == "MostAllocatedWeigher, UtilizationCurveWeigher"
    assert (profile["utilization_curve"], profile["extender_timeout"]) == ("0:3, 80:9", "1.5")
    named = ("NoDiskConflict", "SelectorSpreadPriority", "extenders[1]", "hardPodAffinitySymmetricWeight", "taints")
    assert [name for name in named if name not in left] == []
    (tmp_path / "shardsched.conf").write_text(run("config import", file=text).out)
    [checked] = [row["settings"] for row in run("config check -f json").rows if "profile" in row]
    assert checked["extender_url"]["value"] == "http://127.0.0.1:1/$x"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("kind: Pod\n", "must contain one KubeSchedulerConfiguration or Policy"),
        (HEAD.replace("/v1", "/v9"), "line 1: apiVersion: expected"),
        (HEAD + "profiles: {a: b}\n", "line 3: profiles: expected a list"),
        (HEAD + "profiles: [{}, {}]\n", "two profiles are named"),
        (HEAD + 'profiles: [{schedulerName: "a]\\n[router"}]\n', "a profile's name must be"),
        (HEAD + "profiles:\n- plugins: {score: {enabled: [{name: X, weight: lots}]}}\n", "expected a whole number"),
        (HEAD + "extenders: [{urlPrefix: 'http://u:hunter2@h', bindVerb: b}]\n", "no user, password or query"),
        (HEAD + 'extenders: [{urlPrefix: "http://h", bindVerb: "b\\n[router]"}]\n', "a character that"),
        (HEAD + "extenders: [{urlPrefix: 'http://h', bindVerb: b, httpTimeout: soon}]\n", "a duration such as"),
    ],
)
def test_a_bad_file_prints_nothing_but_the_cause(run, text, cause):
    ran = run("config import", file=text)
    assert (ran.status, ran.out) == (2, "")
    assert cause in ran.err
    assert "hunter2" not in ran.err


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("[profile:x]\nplugins = HTTPExtender\n", "with the profile x: the plugin HTTPExtender failed"),
        ("[profile:pack]\n[shard:a]\nprofile = pak\n", "did you mean 'pack'"),
        ("[shard:a]\ndriver = RAMWeigher\n", "move it to weight_classes"),
    ],
)
def test_the_check_finds_a_profile_or_plugin_that_cannot_work(run, tmp_path, config, cause):
    (tmp_path / "shardsched.conf").write_text(config)
    ran = run("config check")
    assert (ran.status, cause in " ".join(ran.out.split())) == (2, True)
