"""The operator's side of a fleet: keys, the serving process, runs, releases and status."""
