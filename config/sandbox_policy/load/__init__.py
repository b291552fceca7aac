"""From a policy file to a sealed policy. Only this package imports YAML and pydantic.

`document` reads the text, `model` checks its shape, `resolve` settles spellings and defaults, and
`loader` runs the three and gives each fault its line.
"""
