"""Whether the results stay correct under faults and on public traces."""
