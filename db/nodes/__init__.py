"""The state of nodes that both claims and the inventory change, and the log of those changes."""
