"""One attached sandbox. attachment.py joins its session to its log and its allowance of log, its
resolver, its watch on stray packets and its approvals. Budgets that outlive a process are here too,
and gateway.py has what the sandboxes of a process share: the CA, dialer, keys and ceiling.
"""
