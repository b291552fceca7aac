"""What runs in the sandbox: `enter` makes the root, `confine` locks it, and `init` serves."""
