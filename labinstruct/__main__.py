import sys

from labinstruct.cli import main

sys.exit(main())
