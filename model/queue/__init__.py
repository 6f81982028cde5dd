"""Types for queued requests: tickets, proposals and disruption budgets."""
