"""What a run and a gateway share, and all that the runner imports from the gateway."""
