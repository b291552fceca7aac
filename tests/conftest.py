from hypothesis import settings

# The same cases on every run, and no clock in a test.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
