"""The host's side of all that a sandbox sends out: model calls, and other traffic."""
