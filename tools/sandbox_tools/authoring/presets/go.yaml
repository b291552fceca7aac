preset:
  about: Go, and downloads from the proxy in your Go settings
  detect: [go.mod, go.work]
  programs: [go]
  run: go test ./...
filesystem:
  home: dev  # downloads last between runs
