# An agent in CI: it edits the checkout and calls one model API. Nothing else leaves.
version: 1

filesystem:
  read: [/usr]
  write: [.]  # .github and git's hooks and settings stay read-only

network: {}

process:
  env: [LANG, TASK, CI=true, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1]
  limits: {time: 30m}

inference:
  backends:
    - api: anthropic
      url: https://api.anthropic.com
      key: {env: ANTHROPIC_API_KEY}
      models: [claude-*]
      routes:
        - GET /api/hello$
        - GET /api/claude_code/settings$
        - GET /api/claude_code/policy_limits$
  budget: {tokens: 20000000, requests: 500}
