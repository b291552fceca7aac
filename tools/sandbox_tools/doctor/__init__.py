"""`sandbox-run --doctor`: what this host can enforce."""
