from mlaquant.cli.main import main

main()
