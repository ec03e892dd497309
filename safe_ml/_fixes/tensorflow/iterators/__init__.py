"""The implementation of iterator-handles.

`monitored` gives each monitored session a `recovery.Recovery`, which outlives the plain sessions
beneath it. `routes` sends every run of those through a `watcher.Watcher`, which reads the graph
with `survey` and reaches the iterators' tasks through `server`.

The user's graph is never edited. A name written into it would also bind plain sessions and every
copy of an exported graph, and an added op would shift the seeds of later random ops. A named twin
is made on the server instead, and fed in place of the unnamed iterator's resource.
"""
