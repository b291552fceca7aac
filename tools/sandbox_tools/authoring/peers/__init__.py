"""Other sandboxes' policies, carried over without widening them.

Where a right has no exact counterpart, an allow is narrowed or left out and a deny is broadened.
"""
