"""`python -m bench.contestants MODULE work POOL | sample LETTER | publish | flood COUNT DELAY`"""

import importlib
import json
import sys
from typing import Any

from bench.job import Letter

name, action = sys.argv[1:3]
arguments: list[Any] = sys.argv[3:]
if action == "sample":
    arguments = [Letter(*json.loads(arguments[0]))]
getattr(importlib.import_module(f"bench.contestants.{name}"), action)(*arguments)
