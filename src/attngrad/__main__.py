import sys

from attngrad.cli import main

sys.exit(main())
