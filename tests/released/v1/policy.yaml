version: 1
lock-at-creation: true
runtime: namespaces
filesystem:
  read: [/usr, "doc/*"]
  write: [/srv/work, "/srv/**/.venv"]
  absent: ["**/.env"]
  home: agent
network:
  rules:
    - GET api.example.com/v1/admin -> deny
    - GET,HEAD api.example.com/v1 -> allow
    - POST api.example.com/repos/*/issues$ -> ask
    - GET *.example.org/r.git/info/refs?service=git-upload-pack -> allow
    - POST git.example.com/r.git/git-receive-pack refs=refs/heads/agent/* -> allow
    - ANY telemetry.example.com/ -> drop
  private: [10.1.0.0/16]
  tunnels: ["db.example.com:5432"]
  publish: [3000]
  credentials:
    - {env: EXAMPLE_TOKEN, for: api.example.com/v1}
  limits: {body: 8MiB}
process:
  env: [LANG, CI=1]
  limits: {memory: 2GiB, time: 1h}
  daemons: {allow: [gradle]}
  syscalls: {deny: [mknod]}
inference:
  backends:
    - {api: anthropic, key: {env: ANTHROPIC_API_KEY}, models: [claude-*]}
  budget: {tokens: 2000000}
on-violation: {network: rebuild, process: quarantine}
