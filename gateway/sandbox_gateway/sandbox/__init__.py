"""One attached sandbox: its log, budget, approvals and resolver."""
