"""`python -m helpers` is the `casebook` command."""

import sys

from helpers.cli import main

sys.exit(main())
