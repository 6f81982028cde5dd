"""Kubernetes support: the import of kube-scheduler configuration files, and the scheduler extender plugin."""
