preset:
  about: Maven, and downloads from the repositories in your Maven settings
  detect: [pom.xml]
  programs: [mvn, java]
  run: mvn test
filesystem:
  home: dev  # downloads last between runs
