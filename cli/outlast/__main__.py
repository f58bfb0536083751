from outlast.main import main

main()
