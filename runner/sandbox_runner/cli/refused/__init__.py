"""What a run refused, summed up for a person. It enforces nothing."""
