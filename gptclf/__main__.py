from gptclf.cli.app import main

main()
