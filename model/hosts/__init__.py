"""Types for hosts: their inventory, images and measured load, and the state of a shard."""
