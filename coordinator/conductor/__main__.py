from coordinator.conductor.cli import main

main()
