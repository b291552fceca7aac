preset:
  about: git and gh for one GitHub repository, pushing to agent/* only; limit GH_TOKEN to it
  programs: [gh]
  note: >-
    gh needs two rules that cannot name a repository. They read, comment and open pull requests
    wherever GH_TOKEN can, so use a fine-grained token for ${repo} alone, or remove them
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
    # gh's later pages. Reads ANY repository that GH_TOKEN can, public ones too.
    - GET api.github.com/repositories/* -> allow
    # gh pr and gh issue. Reads, comments and opens pull requests ANYWHERE that GH_TOKEN can.
    - POST api.github.com/graphql$ graphql=query,createPullRequest,addComment -> allow
  credentials:  # the sandbox holds a placeholder; the gateway adds the token
    - env: GH_TOKEN
      for:
        - api.github.com/repos/${repo}
        - api.github.com/repositories/*
        - api.github.com/graphql$
    - env: GH_TOKEN
      user: x-access-token
      for:
        - github.com/${repo}.git
        - github.com/${repo}
process:
  env:
    - GH_NO_UPDATE_NOTIFIER=1
    - GH_TELEMETRY=false
