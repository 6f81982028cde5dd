"""Finds the instances that would have no host if a failure domain, such as a host or a rack, were lost."""
