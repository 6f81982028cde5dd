"""The durable queue. A transaction locks the queue's head, then tickets, and then whatever a claim locks."""
