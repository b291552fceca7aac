preset:
  about: Claude Code, with the key in $ANTHROPIC_API_KEY kept outside
  detect: [CLAUDE.md, .claude]
  programs: [claude]
  run: claude --dangerously-skip-permissions
filesystem:
  home: claude-code  # settings and history last between runs
network:
  rules:
    - ANY http-intake.logs.us5.datadoghq.com/ -> drop  # telemetry
    - ANY browser-intake-us5-datadoghq.com/ -> drop
    - ANY api.anthropic.com/api -> drop  # telemetry, feature flags and account look-ups
process:
  env:
    - CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1  # no updates, telemetry or error reports
    - IS_SANDBOX=1
  limits: {time: 168h}
inference:
  backends:
    - api: anthropic
      url: https://api.anthropic.com
      key: {env: ANTHROPIC_API_KEY}
      models: [claude-*]
      allow: []  # add web-search for the WebSearch tool
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
