"""What `network.leaks` looks for, read on the host. It goes to the gateway, and nowhere else."""
