"""`python -m bench.contestants MODULE work POOL | sample DO LANE | publish`"""

import importlib
import sys
from typing import Any

from bench.job import Letter

name, action = sys.argv[1:3]
arguments: list[Any] = sys.argv[3:]
if action == "sample":
    arguments = [Letter(*arguments)]
getattr(importlib.import_module(f"bench.contestants.{name}"), action)(*arguments)
