"""`python -m hf_anydevice.cli`, for when the script is not on the path."""

from . import main

raise SystemExit(main())
