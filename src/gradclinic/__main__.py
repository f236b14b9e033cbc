"""`python -m gradclinic`, which is also how torchrun starts it."""

import sys

from gradclinic.cli import main

sys.exit(main())
