from ce_detector.node import main

main()
