"""One module a contestant. Its docstring states its settings, and is recorded with the results.

Each has `work(pool)`, which is the worker; `sample(letter)`, which declares the topology and sends
one message to every route; and, if it enters those scenes, `publish()`, which never stops.
"""
