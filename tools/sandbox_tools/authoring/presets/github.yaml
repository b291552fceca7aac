preset:
  about: one GitHub repository; read it, push to agent/* and open pull requests, with GH_TOKEN
network:
  rules:
    - GET github.com/${repo}.git/info/refs$ -> allow
    - POST github.com/${repo}.git/git-upload-pack$ -> allow
    - POST github.com/${repo}.git/git-receive-pack$ refs=agent/* -> allow
    - GET github.com/${repo}/info/refs$ -> allow  # the same, for a remote without .git
    - POST github.com/${repo}/git-upload-pack$ -> allow
    - POST github.com/${repo}/git-receive-pack$ refs=agent/* -> allow
    - GET api.github.com/repos/${repo} -> allow
    - POST api.github.com/repos/${repo}/pulls$ -> allow
    - POST api.github.com/repos/${repo}/issues/*/comments$ -> allow
  credentials:  # the sandbox holds a placeholder; the gateway adds the token
    - env: GH_TOKEN
      for: api.github.com/repos/${repo}
    - env: GH_TOKEN
      user: x-access-token
      for:
        - github.com/${repo}.git
        - github.com/${repo}
