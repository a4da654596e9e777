from tsllm.cli import main

main()
