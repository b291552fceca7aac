preset:
  about: Gemini CLI, with the key in $GEMINI_API_KEY kept outside
  detect: [GEMINI.md, .gemini]
  programs: [gemini, node]
  keys: [GEMINI_API_KEY]
  instructions: [~/.gemini/GEMINI.md, ~/.gemini/commands]
  run: gemini
filesystem:
  home: gemini  # settings and history last between runs
network:
  rules:
    - ANY play.googleapis.com/log -> drop  # telemetry
process:
  env:
    - GEMINI_CLI_TRUST_WORKSPACE=true
    # With a base URL set, it would pick a way to sign in that it then rejects.
    - GEMINI_CLI_AUTH_OVERRIDE=gemini-api-key
    - GEMINI_CLI_NO_RELAUNCH=true  # a relaunch forgets that
    - SANDBOX_FLAGS_GEMINI=--yolo  # remove this line to have Gemini ask as well
  limits: {time: 168h}
inference:
  backends:
    - api: gemini
      url: ${GOOGLE_GEMINI_BASE_URL:-https://generativelanguage.googleapis.com}
      key: {env: GEMINI_API_KEY}
      models: [gemini-*]
  budget: {tokens: 2000000000, requests: 100000}  # cached input counts too
