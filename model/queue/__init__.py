"""Types for queued requests: their state, the hosts that workers propose for them, and the limits on preemption."""
