"""The durable request queue. The lock order is the `queue_head` row, then tickets, then the rows that a claim locks."""
