"""Code that claims and inventory updates share: node locks, node images, NUMA topologies and the changelog."""
