"""The release. The build reads it here, since asking the installation would slow each start."""

__version__ = "0.1.0"
