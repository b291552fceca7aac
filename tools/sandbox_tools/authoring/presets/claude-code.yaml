preset:
  about: Claude Code, with the key in $ANTHROPIC_API_KEY kept outside
  detect: [CLAUDE.md, .claude]
  programs: [claude]
  keys: [ANTHROPIC_API_KEY]
  instructions: [~/.claude/CLAUDE.md, ~/.claude/rules, ~/.claude/commands, ~/.claude/agents]
  run: claude
filesystem:
  home: claude-code  # settings and history last between runs
network:
  rules:
    - GET platform.claude.com/v1/oauth/hello$ -> allow  # the first start checks its connection
    # telemetry and feature flags
    - ANY api.anthropic.com/api/event_logging -> drop
    - ANY api.anthropic.com/api/eval -> drop
    - ANY api.anthropic.com/api/claude_code/metrics -> drop
    - ANY http-intake.logs.us5.datadoghq.com/ -> drop
    - ANY browser-intake-us5-datadoghq.com/ -> drop
process:
  env:
    - CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1  # no updates, telemetry or error reports
    - CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL=1
    - IS_DEMO=1  # no first-start questions
    - CLAUDE_CODE_SANDBOXED=1
    - ANTHROPIC_AUTH_TOKEN=sandbox-placeholder-ANTHROPIC_API_KEY  # taken without a question
    # The sandbox is the guard. Remove this line to have Claude Code ask as well.
    - SANDBOX_FLAGS_CLAUDE=--dangerously-skip-permissions --settings {"skipDangerousModePermissionPrompt":true}
  daemons: allow  # or a server that it starts with `&` is killed. All end with the run
  limits: {time: 168h}
inference:
  backends:
    - api: anthropic
      url: ${ANTHROPIC_BASE_URL:-https://api.anthropic.com}
      key: {env: ANTHROPIC_API_KEY}
      models: [claude-*]
      allow: []  # add web-search for the WebSearch tool
      routes:
        - GET /api/hello$
        - GET /api/claude_code/settings$  # your organization's managed settings
        - GET /api/claude_code/policy_limits$
        - GET /api/web/domain_info$  # asked before WebFetch, which still needs a network rule
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
