"""`python -m shapewise`."""

import sys

from shapewise.cli import main

sys.exit(main())
