from fedopt.cli import main

main()
