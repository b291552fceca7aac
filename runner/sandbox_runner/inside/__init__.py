"""The code that runs inside a sandbox, whatever the runtime. It needs only the standard library."""
