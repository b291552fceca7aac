"""From YAML to a sealed policy. Only this package imports YAML and pydantic."""
