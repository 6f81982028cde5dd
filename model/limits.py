"""Size limits on input."""

from typing import Final

INSTANCES_PER_REQUEST: Final = 10_000
REQUESTS_PER_CALL: Final = 1_000
GANG_MEMBERS: Final = 1_000
PRIORITY: Final = 2**31 - 1
IMAGES_PER_REQUEST: Final = 100
NAME_LENGTH: Final = 255
HOSTS: Final = 200_000
FILE_BYTES: Final = 256 * 1024 * 1024
NESTING: Final = 32  # The depth of lists and mappings inside one another.
# The entries of one list inside a request or an inventory. The number of requests in a file is not limited.
LIST_ENTRIES: Final = 2 * HOSTS
DAEMON_SETS: Final = 256
RULES_PER_FIELD: Final = 64  # The rules, labels or selector values in one field, such as `affinity`.
SELECTOR_LENGTH: Final = 4096
# The next two limits apply only to new requests. A request that was stored by an earlier release may exceed them.
RESOURCE_CLASSES: Final = 1_000  # In one request.
SELECTOR_REQUIREMENTS: Final = 256  # In all of one request's selectors together.
# A request's number of affinity, anti-affinity and spread rules, times its number of instances.
RULES_TIMES_INSTANCES: Final = 100_000
# The operators and operands in Nova's hint `query`, each of which is evaluated for every host.
QUERY_TERMS: Final = 1_000
PAGE_ROWS: Final = 10_000
NAMES_PER_CALL: Final = 200_000

# The largest amount of a resource. The engine counts in float64, which is exact for integers well above this.
AMOUNT: Final = 10**15

REQUEST_BYTES: Final = 1024 * 1024  # The JSON of one request, without its id and its instance names.
# A request's size times its number of instances, because each instance's claim stores a copy of the request.
STORED_BYTES_PER_REQUEST: Final = 64 * 1024 * 1024
# The JSON of one call's arguments or of its reply.
MESSAGE_BYTES: Final = 256 * 1024 * 1024
# Requests are sent in batches of about this size, so that a batch is one message and is decided quickly.
BATCH_BYTES: Final = 2 * 1024 * 1024
LEASE_SECONDS: Final = 30 * 86_400  # A request's `lease`, after which its claims expire unless they are confirmed.

# A shard's name is part of its queue names, which AMQP limits to 255 bytes.
SHARD_NAME_LENGTH: Final = 64

# These limits are for one host.
CPUS: Final = 8192  # Linux supports no more.
NUMA_NODES: Final = 64
DEVICES: Final = 4096
# These limits are for one instance.
CPU_POOLS: Final = 16
DEVICE_ENTRIES: Final = 16

# A "did you mean" hint compares at most this many names, because more would take seconds.
NAMES_SUGGESTED_FROM: Final = 20_000
