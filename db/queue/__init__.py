"""The durable request queue. The lock order is the `queue_head` row, queued requests, then a claim's locks."""
