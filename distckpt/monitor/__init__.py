"""What people see of a run: events, log lines and stats while it runs, and a report afterwards. It needs no torch."""
