preset:
  about: fetch from this project's git remote, and never push
  detect: [.git]
