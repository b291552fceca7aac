preset:
  about: Codex, with the key in $OPENAI_API_KEY kept outside
  detect: [.codex]
  programs: [codex, node]
  run: sh -c 'exec codex $CODEX_FLAGS $CODEX_PROVIDER$OPENAI_BASE_URL "$@"' codex
filesystem:
  home: codex  # settings and history last between runs
network:
  rules:
    # telemetry, tips and the update check
    - ANY ab.chatgpt.com/ -> drop
    - GET raw.githubusercontent.com/openai/codex/main/announcement_tip.toml -> drop
    - GET api.github.com/repos/openai/codex/releases/latest -> drop
process:
  env:
    # Its own sandbox cannot start inside this one, and the rest would be refused.
    - CODEX_FLAGS=--dangerously-bypass-approvals-and-sandbox --disable daemon_auto_start --disable plugins -c web_search=disabled
    # A provider of its own makes Codex use HTTP in place of a WebSocket.
    - CODEX_PROVIDER=-c model_provider=sandbox -c model_providers.sandbox.name=OpenAI -c model_providers.sandbox.env_key=OPENAI_API_KEY -c model_providers.sandbox.base_url=
  limits: {time: 168h}
inference:
  backends:
    - api: openai
      url: https://api.openai.com/v1
      key: {env: OPENAI_API_KEY}
      models: [gpt-*, codex-*]
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
