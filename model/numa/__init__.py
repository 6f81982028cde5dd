"""Types for NUMA nodes, CPU pools, huge pages and devices, and the arithmetic on them."""
