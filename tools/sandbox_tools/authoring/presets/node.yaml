preset:
  about: Node, and downloads from the registry in your npm settings
  detect: [package.json]
  programs: [node, npm]
  run: sh -c 'npm install && npm test'
process:
  env:
    - npm_config_audit=false  # an audit uploads the list of dependencies
    - npm_config_update_notifier=false
