"""`python -m svmqp`, which is the `svmqp` command."""

import sys

from svmqp.cli import main

sys.exit(main())
