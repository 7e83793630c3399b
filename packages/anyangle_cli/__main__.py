from anyangle_cli import main

main()
