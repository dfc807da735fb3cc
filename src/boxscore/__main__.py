from boxscore.cli import main

main()
