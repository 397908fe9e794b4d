from engine_adapters.npu_worker.cli import main

main()
