from execubench.cli import main

main()
