# Aider with a model that llama.cpp serves on this machine, and no other network.
version: 1

filesystem:
  read: [/usr, /opt/aider]  # where aider is installed
  write: [.]

network:
  rules:
    - GET raw.githubusercontent.com/BerriAI/litellm -> drop  # a price list

process:
  env:
    - LANG
    - TERM
    - PATH
    - AIDER_ANALYTICS=false
    - AIDER_CHECK_UPDATE=false
    - AIDER_SHOW_MODEL_WARNINGS=false
    - AIDER_SHOW_RELEASE_NOTES=false

inference:
  backends:
    - api: openai
      url: http://localhost:8080/v1
      key: {env: LLAMA_API_KEY}
      models: [local]
  budget: {tokens: 200000, requests: 100}
