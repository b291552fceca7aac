preset:
  about: Codex, with the key in $OPENAI_API_KEY kept outside
  detect: [.codex]
  programs: [codex, node]
  keys: [OPENAI_API_KEY]
  instructions: [~/.codex/AGENTS.md, ~/.codex/AGENTS.override.md, ~/.codex/prompts]
  run: codex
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
    # Its own sandbox cannot start in this one. A provider of its own makes it use HTTP.
    - SANDBOX_FLAGS_CODEX=-c sandbox_mode=danger-full-access -c approval_policy=never
      --disable daemon_auto_start --disable plugins -c web_search=disabled
      -c projects={"${project}"={trust_level="trusted"}}
      -c model_provider=sandbox -c model_providers.sandbox.name=OpenAI
      -c model_providers.sandbox.env_key=OPENAI_API_KEY
      -c model_providers.sandbox.base_url=${OPENAI_BASE_URL:-https://api.openai.com/v1}
  limits: {time: 168h}
inference:
  backends:
    - api: openai
      url: ${OPENAI_BASE_URL:-https://api.openai.com/v1}
      key: {env: OPENAI_API_KEY}
      models: [gpt-*, codex-*]
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
