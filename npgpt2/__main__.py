from npgpt2.cli import main

raise SystemExit(main())
