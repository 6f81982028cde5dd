"""Sets the services' RabbitMQ defaults. Also checks, at start-up and in `config check`, that the broker is usable."""

import functools

from shardsched.cli.configuration import configured_shards
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.opts.libraries import set_default
from shardsched.rpc import broker_check
from shardsched.rpc.protocol import shard_topic

# The limit on unacknowledged messages per process. A frozen process therefore blocks only a few calls.
_PREFETCH_COUNT = 8
# How many seconds a service keeps trying to send a reply whose queue is missing. This is shorter than oslo.messaging's
# default, because the wait occupies a thread and delays shutdown.
_MISSING_REPLY_QUEUE_TIMEOUT = 15


def set_service_defaults(loaded: LoadedConfig) -> None:
    set_rabbit_default = functools.partial(set_default, loaded.oslo_conf, "oslo_messaging_rabbit")
    set_rabbit_default("rabbit_qos_prefetch_count", _PREFETCH_COUNT)
    if loaded.settings.nova is None:
        # Nova never retries a call whose reply is lost, so Nova mode keeps the library's longer wait of one minute.
        set_rabbit_default("kombu_missing_consumer_retry_timeout", _MISSING_REPLY_QUEUE_TIMEOUT)


def check_broker(loaded: LoadedConfig) -> None:
    """Raise InvalidInput or Unreachable unless the services could use the broker. No connection is left open."""
    settings, topic = loaded.settings, loaded.settings.router.topic
    queues = [f"{topic}.{settings.host}", *(shard_topic(topic, shard) for shard in sorted(configured_shards(settings)))]
    broker_check.check_broker(loaded.oslo_conf, topic, queues)
