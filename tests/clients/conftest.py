"""The Python package is imported from where pip installed it, never from the checkout."""

import sys

from harness.packages import python_site

sys.path.insert(0, str(python_site()))
