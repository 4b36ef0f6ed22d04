from callyard.cli import main

main()
