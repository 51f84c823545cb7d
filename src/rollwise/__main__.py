from rollwise.cli.main import main

main()
