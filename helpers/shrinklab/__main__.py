from shrinklab.cli import main

main()
