"""A refusal tells the tenant about the tenant's own request, and the operator about the cloud's settings."""

from types import SimpleNamespace

import pytest

from shardsched.adapters.nova.objects.request_spec import read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.request_spec.cloud import CloudOverview
from shardsched.adapters.nova.request_spec.translation import translate
from shardsched.adapters.nova.scheduling.tenant_messages import describe_error, describe_refusal
from shardsched.conf.settings import NovaRequestSettings
from shardsched.model.decision import FunnelStep, Refused
from shardsched.model.errors import PluginFailed

EMPTY_CLOUD = SimpleNamespace(overview=CloudOverview, nodes_named=lambda *_: [], hosts_of=lambda _: {})
SEGMENT_WITHOUT_HOSTS = SimpleNamespace(neutron=lambda _: {"subnets": [{"segment_id": "s"}]}, placement=lambda _: None)
ROUTED = {"query_placement_for_routed_network_aggregates": True}


def wrapped(**fields):
    return {"nova_object.name": "Object", "nova_object.data": fields}


def refusal_of(extra_specs=None, options=None, networks=None, **fields):
    spec = read_spec(wrapped(flavor=wrapped(vcpus=1, memory_mb=1024, extra_specs=extra_specs), **fields))
    settings = NovaRequestSettings(**options or {})
    with pytest.raises(Refusal) as caught:
        translate(spec, ["vm"], request_id="req", cloud=EMPTY_CLOUD, settings=settings, networks=networks)
    return caught.value


ON_NETWORK = {"requested_networks": wrapped(objects=[wrapped(network_id="net")])}


@pytest.mark.parametrize(
    ("case", "for_operator", "for_tenant"),
    [
        (
            {
                "options": {
                    "limit_tenants_to_placement_aggregate": True,
                    "placement_aggregate_required_for_tenants": True,
                }
            },
            "placement_aggregate_required_for_tenants",
            "No suitable host is open to this project.",
        ),
        (
            {"options": ROUTED, **ON_NETWORK},
            "Neutron is not configured",
            "The scheduler cannot look up the server's networks.",
        ),
        (
            {"options": ROUTED, "networks": SEGMENT_WITHOUT_HOSTS, **ON_NETWORK},
            "has no aggregate",
            "No host is known to reach the network or port 'net'.",
        ),
        (
            {"extra_specs": {"shardsched:runtime_class": "kata"}},
            "[runtime_class:NAME]",
            "The extra spec 'shardsched:runtime_class' is not valid.",
        ),
        ({"force_hosts": ["compute-17"]}, "compute-17", "The requested host is not available."),
    ],
)
def test_only_the_operator_reads_of_the_clouds_settings(case, for_operator, for_tenant):
    refusal = refusal_of(**case)
    assert for_operator in str(refusal)
    assert describe_error(refusal, in_detail=False) == for_tenant


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ({"instance_group": wrapped(policy="sociable")}, "policy 'sociable' is not known"),
        ({"scheduler_hints": {"shardsched:labels": ["web"]}}, "expected KEY=VALUE, got 'web'"),
        ({"scheduler_hints": {"shardsched:sprea": ["rack"]}}, "did you mean 'shardsched:spread'"),
        (
            {"extra_specs": {"hw:tpm_version": "2.0"}, "image": wrapped(properties=wrapped(hw_tpm_version="1.2"))},
            "hw:tpm_version and the image's hw_tpm_version disagree",
        ),
    ],
)
def test_the_tenant_reads_of_a_mistake_in_the_request(case, cause):
    assert cause in describe_error(refusal_of(**case), in_detail=False)


def test_a_refusal_with_no_text_for_tenants_reveals_nothing():
    assert describe_error(Refusal("compute-17 is down"), in_detail=False) == "The server cannot be placed as requested."


def test_the_tenant_never_reads_the_name_of_a_plugin():
    failure = PluginFailed.from_error("acme.filters.SecretFilter", KeyError("rack-7"))
    assert describe_error(failure, in_detail=False) == "The scheduler could not complete the request."
    assert "SecretFilter" in describe_error(failure, in_detail=True)

    def removed_by(step):
        refused = Refused(shard="s", message="", funnel=(FunnelStep("shard", 3), FunnelStep(step, 0)))
        return describe_refusal(refused, {"VCPU": 1})

    assert removed_by("SecretFilter") == removed_by("ACL") == "No host is available for this server."
    assert removed_by("VCPU") == "No suitable host has enough free VCPU."
