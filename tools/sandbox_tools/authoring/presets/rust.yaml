preset:
  about: Rust, and downloads from the registries that your Cargo uses
  detect: [Cargo.toml]
  programs: [cargo, rustc]
  run: cargo test
filesystem:
  home: dev  # downloads last between runs
