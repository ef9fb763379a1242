"""Sandboxes as Pods. It needs the `kubernetes` extra."""
