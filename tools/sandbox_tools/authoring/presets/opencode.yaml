preset:
  about: OpenCode, with the keys in $ANTHROPIC_API_KEY and $OPENAI_API_KEY kept outside
  detect: [opencode.json, .opencode]
  programs: [opencode]
  keys: [ANTHROPIC_API_KEY, OPENAI_API_KEY]
  instructions: [~/.config/opencode/AGENTS.md]
  run: opencode
  note: OpenCode asks npm for its plugin package at each start; --preset node allows that
filesystem:
  home: opencode  # settings and history last between runs
process:
  env:
    - OPENCODE_DISABLE_AUTOUPDATE=1
    - OPENCODE_DISABLE_MODELS_FETCH=1
    - OPENCODE_DISABLE_LSP_DOWNLOAD=1
    # Its base URL for Anthropic ends in /v1, and its own hosted models have no backend here.
    - OPENCODE_CONFIG_CONTENT={"disabled_providers":["opencode"],"provider":{"anthropic":{"options":{"baseURL":"{env:ANTHROPIC_BASE_URL}/v1"}}}}
  limits: {time: 168h}
