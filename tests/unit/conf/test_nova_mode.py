"""Tests loading a real nova.conf together with a shardsched file."""

import pytest

NOVA_CONF = """\
[DEFAULT]
my_ip = 192.0.2.10
state_path = /var/lib/nova
log_dir = $state_path/log
transport_url = rabbit://nova:broker-secret@$my_ip:5672/
compute_driver = libvirt.LibvirtDriver
cpu_allocation_ratio = 4.0
cpu_allocation_ratio = 8.0
service_down_time = 120
default_availability_zone = core

[api_database]
connection = mysql+pymysql://nova:db-secret@db/nova_api
max_retries = -1

[database]
connection = mysql+pymysql://nova:db-secret@db/nova_cell0
max_retries = -1

[placement]
auth_type = password
auth_url = http://$my_ip:5000/v3
username = placement
password = half #of pa$$word
region-name = RegionOne

[keystone_authtoken]
password = un$expandable

[pci]
alias = {"vendor_id": "8086", "name": "a1"}
alias = {"vendor_id": "10de", "name": "a2"}

[devices]
enabled_mdev_types = nvidia-35

[mdev_nvidia-35]
device_addresses = 0000:84:00.0

[oslo_messaging_rabbit]
rabbit_quorum_queue = true
use_queue_manager = true
an_option_of_a_later_release = 1

[scheduler]
max_attempts = 5
limit_tenants_to_placement_aggregate = true

[filter_scheduler]
available_filters = nova.scheduler.filters.all_filters
track_instance_changes = false
ram_weight_multiplier = -1.0
"""
SHARDSCHED_CONF = """\
[shardsched_database]
connection = mysql+pymysql://shardsched:db-secret@db/shardsched  # a comment, in our file

[placement_database]
connection = mysql+pymysql://reader:db-secret@db/placement
"""


@pytest.fixture
def check(write, check_files):
    def check(nova="", ours="", *, base=SHARDSCHED_CONF):
        loaded, problems = check_files([write(NOVA_CONF + nova, "nova.conf"), write(base + ours)])
        assert "secret" not in f"{problems} {loaded}"
        return loaded, problems

    return check


def test_only_the_scheduler_options_of_nova_conf_are_read(check):
    loaded, problems = check()
    assert problems == []
    settings, nova = loaded.settings, loaded.settings.nova
    assert settings.transport_url == "rabbit://nova:broker-secret@192.0.2.10:5672/"
    databases = (settings.database, nova.api_database, nova.cell0_database, nova.placement_database)
    assert [each.url.rpartition("/")[2] for each in databases] == ["shardsched", "nova_api", "nova_cell0", "placement"]
    assert (nova.placement["password"], nova.placement["region_name"]) == ("half #of pa$word", "RegionOne")
    assert (nova.service_down_time, nova.requests.default_availability_zone) == (120, "core")
    assert nova.requests.limit_tenants_to_placement_aggregate
    assert [settings.rules.base[name].value for name in ("max_attempts", "ram_weight_multiplier")] == [5, -1.0]
    assert loaded.oslo_conf.log_dir == "/var/lib/nova/log"
    assert loaded.oslo_conf.oslo_messaging_rabbit.rabbit_quorum_queue


@pytest.mark.parametrize(
    ("nova", "says", "is_error"),
    [
        ("enabled_filters = ComputeFilter,LicenceFilter", "no filter named 'LicenceFilter'", True),
        ("[DEFAULT]\nservicegroup_driver = mc", "so 'mc' cannot work", True),
        ("[scheduler]\nmax_placement_results = many", "expected a whole number", True),
        ("[shard:ssd]\nram_weight_multiplir = 2", "did you mean 'ram_weight_multiplier'", True),
        ("[routr]", "did you mean 'router'", True),
        ("use_baremetal_filters = true", "use_baremetal_filters was removed in Nova 18", False),
        ("[scheduler]\nquery_placement_for_availability_zone = true", "was removed in Nova 28", False),
        ("[scheduler]\ndriver = filter_scheduler", "was removed in Nova 23", False),
        ("[DEFAULT]\nscheduler_default_filters = RamFilter", "set [filter_scheduler] enabled_filters instead", False),
        ("[scheduler]\nworkers = 8", "serve --workers", False),
    ],
)
def test_an_unsupported_option_is_reported_with_its_line(check, nova, says, is_error):
    _, [problem] = check(f"{nova}\n")
    assert says in problem.message
    assert (problem.file, problem.line) == ("nova.conf", len((NOVA_CONF + nova).splitlines()))
    assert problem.is_error == is_error


def test_the_shardsched_file_can_override_nova_conf(check):
    nova = "available_filters = acme.filters.Licence\nenabled_filters = Licence\n"
    ours = "[filter_scheduler]\navailable_filters = nova.scheduler.filters.all_filters\nenabled_filters = ComputeFilter"
    loaded, problems = check(nova, ours)
    assert problems == []
    assert loaded.settings.rules.base["enabled_filters"].value == ("ComputeFilter",)


def test_the_shardsched_file_is_still_checked_strictly(check):
    _, [problem] = check(ours="[DEFAULT]\ndebgu = true\n")
    assert problem.is_error
    assert "did you mean 'debug'" in problem.message


def test_credentials_can_be_in_a_separate_auth_section(check):
    loaded, problems = check("[placement]\nauth_section = service_login\n[service_login]\nusername = nova\n")
    assert problems == []
    assert loaded.settings.nova.placement["username"] == "nova"


def test_the_metrics_section_sets_the_metrics_plugins_options(check):
    loaded, problems = check("[metrics]\nweight_multiplier = 2\nrequired = false\n")
    assert problems == []
    base = loaded.settings.rules.base
    assert (base["metrics_weight_multiplier"].value, base["metrics_required"].value) == (2.0, False)


def test_the_ledger_and_placement_databases_are_required(check):
    _, problems = check(base="")
    assert ["[shardsched_database]" in problem.message for problem in problems] == [True, False]
    assert "[placement_database] connection" in problems[1].message


def test_the_ledger_cannot_be_one_of_novas_databases(check):
    _, [problem] = check(
        base=SHARDSCHED_CONF.replace("shardsched:db-secret@db/shardsched", "nova:db-secret@db/nova_cell0")
    )
    assert "a database of its own" in problem.message


def test_a_forgotten_nova_conf_is_an_error(problems):
    assert ["pass nova.conf too" in problem.message for problem in problems(SHARDSCHED_CONF)] == [True, True]


def test_a_quota_is_refused(check):
    _, problems = check(ours=SHARDSCHED_CONF + "[quota:shop]\nlimits = VCPU:1\n")
    assert ["is refused in Nova mode" in str(problem) for problem in problems if problem.is_error] == [True]


def test_max_report_age_is_refused(check):
    _, problems = check(ours=SHARDSCHED_CONF + "[shard:a]\nmax_report_age = 5\n")
    assert ["service_down_time" in str(problem) for problem in problems if problem.is_error] == [True]
