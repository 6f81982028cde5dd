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
NESTING: Final = 32
DAEMON_SETS: Final = 256
RULES_PER_FIELD: Final = 64
SELECTOR_LENGTH: Final = 4096
PAGE_ROWS: Final = 10_000
NAMES_PER_CALL: Final = 200_000

# The engine counts in float64, which is exact for integers well above this.
AMOUNT: Final = 10**15

# Each claim stores its request, so a request's text is written once for each instance.
REQUEST_BYTES: Final = 1024 * 1024
STORED_BYTES_PER_REQUEST: Final = 64 * 1024 * 1024
LEASE_SECONDS: Final = 30 * 86_400

# A shard's name is part of its queue names, which AMQP limits to 255 bytes.
SHARD_NAME_LENGTH: Final = 64

# These limits are for one host. Linux supports no more CPUs than this.
CPUS: Final = 8192
NUMA_NODES: Final = 64
DEVICES: Final = 4096
# These limits are for one instance.
CPU_POOLS: Final = 16
DEVICE_ENTRIES: Final = 16
# Finding the closest match among more names than this would take seconds.
NAMES_SUGGESTED_FROM: Final = 20_000
