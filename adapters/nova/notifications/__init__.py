"""Sends the notifications that nova-scheduler sends."""
