"""Sends batches to live workers, and fails over when one does not answer."""
