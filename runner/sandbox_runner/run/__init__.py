"""One life cycle for the command line and the API: build, probe, hand over, heal, end."""
