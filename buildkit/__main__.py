from buildkit.cli.app import main

main()
