# Clone and fetch one repository, and never push. A rule for /o/r would not cover /o/r.git.
version: 1

filesystem:
  read: [/usr]
  write: [.]

network:
  rules:
    - GET git.example.com/o/r.git/info/refs$?service=git-upload-pack -> allow
    - POST git.example.com/o/r.git/git-upload-pack$ -> allow

process: {}

inference: {}
