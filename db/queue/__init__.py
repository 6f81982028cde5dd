"""The durable queue. A transaction takes the head, then tickets, and then what a claim takes."""
