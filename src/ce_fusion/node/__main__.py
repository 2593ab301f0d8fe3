from ce_fusion.node import main

main()
