"""Loads the kinds of nova.conf that older releases and the deployment tools have."""

import pytest

from shardsched.conf import loading
from shardsched.rpc.transport import open_notification_transport, open_transport

NOVA_CONF = """\
[api_database]
connection = mysql+pymysql://db/nova_api
[database]
connection = mysql+pymysql://db/nova_cell0
[placement]
auth_type = password
[DEFAULT]
transport_url = rabbit://broker/
"""
OLD_NAMES = """\
log_file = new.log
logfile = old.log
logdir = /var/log/nova
rabbit_ha_queues = true
notification_driver = messagingv2
[oslo_messaging_rabbit]
rabbit_use_ssl = true
kombu_ssl_ca_certs = /etc/nova/ca.pem
rabbit_quroum_max_memory_bytes = 5
heartbeat_in_pthread = false
"""
OUR_CONF = """\
[shardsched_database]
connection = mysql+pymysql://db/shardsched
[placement_database]
connection = mysql+pymysql://db/placement
[oslo_messaging_rabbit]
ssl_ca_file = /etc/shardsched/ca.pem
"""
# What each tool adds that a plain nova.conf lacks: empty values, dropped options and parameters in URLs.
BY_TOOL = {
    "kolla-ansible": """\
log_dir = /var/log/kolla/nova
transport_url = rabbit://openstack:pw@node1:5671,openstack:pw@node2:5671//
[database]
max_overflow = 1000
max_pool_size = 1
max_retries = -1
[oslo_messaging_rabbit]
heartbeat_in_pthread = False
use_queue_manager = true
rabbit_quorum_queue = true
rabbit_transient_quorum_queue = true
rabbit_stream_fanout = true
rabbit_qos_prefetch_count = 50
[placement]
cafile =
valid_interfaces = internal
[notifications]
[filter_scheduler]
""",
    "OpenStack-Ansible": """\
use_journal = True
transport_url = rabbit://nova:pw@node1:5671,nova:pw@node2:5671/nova?ssl=1&ssl_version=TLSv1_2&ssl_ca_file=
[oslo_messaging_notifications]
topics =
driver = noop
transport_url = rabbit://nova:pw@node1:5672/nova?ssl=0
[oslo_messaging_rabbit]
hostname = node1-nova
rabbit_quorum_delivery_limit = 0
[database]
connection = mysql+pymysql://nova:pw@db:3306/nova?charset=utf8&ssl_verify_cert=true
pool_timeout = 30
[placement]
insecure = False
[filter_scheduler]
max_io_ops_per_host = 10
host_subset_size = 10
track_instance_changes = True
""",
    "openstack-helm": """\
log_config_append = /etc/nova/logging.conf
my_ip = 0.0.0.0
[oslo_messaging_rabbit]
rabbit_ha_queues = true
[oslo_messaging_notifications]
driver = messagingv2
[placement]
auth_version = v3
[scheduler]
discover_hosts_in_cells_interval = -1
""",
}


@pytest.mark.parametrize("tool", BY_TOOL)
def test_the_options_of_a_deployment_tool_load_and_suit_the_messaging_library(write, tool):
    loaded = loading.load([write(NOVA_CONF + BY_TOOL[tool], "nova.conf"), write(OUR_CONF)])
    assert loaded.warnings == ()
    # A transport makes no connection until it is used.
    open_transport(loaded.oslo_conf).cleanup()
    open_notification_transport(loaded.oslo_conf).cleanup()


def test_options_from_another_source_get_a_warning(write):
    loaded = loading.load([write(f"{NOVA_CONF}config_source = vault\n", "nova.conf"), write(OUR_CONF)])
    assert "does not read config_source" in loaded.warnings[0].message


def test_an_old_name_counts_unless_the_current_name_is_set(write):
    loaded = loading.load([write(NOVA_CONF + OLD_NAMES, "nova.conf"), write(OUR_CONF)])
    conf, rabbit = loaded.oslo_conf, loaded.oslo_conf.oslo_messaging_rabbit
    assert (conf.log_dir, conf.log_file, loaded.warnings) == ("/var/log/nova", "new.log", ())
    assert conf.oslo_messaging_notifications.driver == ["messagingv2"]
    assert (rabbit.ssl, rabbit.rabbit_ha_queues, rabbit.rabbit_quorum_max_memory_bytes) == (True, True, 5)
    assert rabbit.ssl_ca_file == "/etc/shardsched/ca.pem"
