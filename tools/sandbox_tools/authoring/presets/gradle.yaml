preset:
  about: Gradle and its daemon, and downloads from Maven's repositories
  detect: [build.gradle, build.gradle.kts, settings.gradle, settings.gradle.kts]
  programs: [gradle, java]
  run: gradle test
filesystem:
  home: dev  # downloads last between runs
process:
  daemons: {allow: [java]}
