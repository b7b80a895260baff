"""`python -m hf_anydevice.cli`, which leaves the current folder on Python's path."""

from . import main

raise SystemExit(main())
