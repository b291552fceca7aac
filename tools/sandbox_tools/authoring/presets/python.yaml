preset:
  about: Python, and downloads from the index in your pip settings
  detect: [pyproject.toml, setup.py, requirements.txt, Pipfile]
  programs: [python3, uv]
  run: sh -c 'python3 -m venv .venv && .venv/bin/pip install -e .'
process:
  env: [PIP_DISABLE_PIP_VERSION_CHECK=1]
