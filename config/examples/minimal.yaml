# System programs, the working directory, and one read-only corner of one API.
version: 1
filesystem:
  read: [/usr]
  write: [.]
  absent: ["**/.env"]
network:
  rules:
    - GET api.example.com/v1/admin -> deny
    - GET,HEAD api.example.com/v1 -> allow
process:
  env: [LANG, TERM]
inference: {}
