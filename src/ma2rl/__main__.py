from ma2rl.cli import main

main()
