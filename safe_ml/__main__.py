import sys

from safe_ml._cli import main

sys.exit(main())
