preset:
  about: Codex, with the key in $OPENAI_API_KEY kept outside
  detect: [.codex]
  programs: [codex, node]
  run: codex
filesystem:
  home: codex  # settings and history last between runs
network:
  rules:
    - ANY ab.chatgpt.com/ -> drop  # telemetry
process:
  limits: {time: 168h}
inference:
  backends:
    - api: openai
      url: https://api.openai.com/v1
      key: {env: OPENAI_API_KEY}
      models: [gpt-*, codex-*]
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
