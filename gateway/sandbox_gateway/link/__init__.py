"""What a run and a gateway share: one framing, one client, typed events and the log."""
