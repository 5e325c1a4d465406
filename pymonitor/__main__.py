from pymonitor.cli import main

raise SystemExit(main())
