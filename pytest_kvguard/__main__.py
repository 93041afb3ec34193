import sys

from pytest_kvguard.cli import main

sys.exit(main())
