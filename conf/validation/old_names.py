"""Translates old oslo.log and oslo.messaging option names in nova.conf to their current names.

Nova 29 to 33 use versions of these libraries that accept the old names. shardsched uses newer versions, which do not.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Final

from shardsched.conf.parsing.ini import Block

_RABBIT: Final = "oslo_messaging_rabbit"
_NOTIFICATIONS: Final = "oslo_messaging_notifications"
_MOVED_TO_RABBIT: Final = (
    *("amqp_auto_delete", "rabbit_ha_queues", "rabbit_login_method", "rabbit_retry_backoff", "kombu_reconnect_delay"),
    *("rpc_conn_pool_size", "conn_pool_min_size", "conn_pool_ttl"),
)
# This maps an option's old section and name to its current section and name.
_CURRENT_NAMES: Final = {
    ("DEFAULT", "logdir"): ("DEFAULT", "log_dir"),
    ("DEFAULT", "logfile"): ("DEFAULT", "log_file"),
    ("DEFAULT", "log_config"): ("DEFAULT", "log_config_append"),
    ("DEFAULT", "log-config"): ("DEFAULT", "log_config_append"),
    ("DEFAULT", "notification_driver"): (_NOTIFICATIONS, "driver"),
    ("DEFAULT", "notification_topics"): (_NOTIFICATIONS, "topics"),
    ("DEFAULT", "notification_transport_url"): (_NOTIFICATIONS, "transport_url"),
    ("rpc_notifier2", "topics"): (_NOTIFICATIONS, "topics"),
    (_RABBIT, "rabbit_use_ssl"): (_RABBIT, "ssl"),
    (_RABBIT, "kombu_ssl_version"): (_RABBIT, "ssl_version"),
    (_RABBIT, "kombu_ssl_ca_certs"): (_RABBIT, "ssl_ca_file"),
    (_RABBIT, "kombu_ssl_certfile"): (_RABBIT, "ssl_cert_file"),
    (_RABBIT, "kombu_ssl_keyfile"): (_RABBIT, "ssl_key_file"),
    (_RABBIT, "rabbit_quroum_max_memory_bytes"): (_RABBIT, "rabbit_quorum_max_memory_bytes"),
    (_RABBIT, "rabbit_quroum_max_memory_length"): (_RABBIT, "rabbit_quorum_max_memory_length"),
} | {("DEFAULT", name): (_RABBIT, name) for name in _MOVED_TO_RABBIT}


def renamed_blocks(nova_blocks: Iterable[Block]) -> Iterator[Block]:
    """For each option with an old name, yield a block that sets the current name, unless the files set both names."""
    entries = [(_section_of(block), entry) for block in nova_blocks for entry in block.entries]
    names = {(section, entry.key) for section, entry in entries}
    for section, entry in entries:
        if (current := _CURRENT_NAMES.get((section, entry.key))) and current not in names:
            current_section, current_key = current
            yield Block(current_section, entry.location, [replace(entry, key=current_key)])


def _section_of(block: Block) -> str:
    return block.header if block.header == "DEFAULT" else block.header.lower()
