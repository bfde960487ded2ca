from dagreplay.cli.main import main

main()
