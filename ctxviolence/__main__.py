from ctxviolence.cli import main

main()
