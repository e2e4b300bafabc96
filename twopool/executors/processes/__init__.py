"""Handler processes.

`fork_server`, `template` and `child` run outside the main process. The rest is its side.
"""
