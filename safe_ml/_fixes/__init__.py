"""The list of fixes. Every module named here loads with ``safe_ml``, so it must import little."""

from safe_ml._fixes.keras import graph_leak, workers
from safe_ml._fixes.mxnet import mxnet_import, mxnet_loader
from safe_ml._fixes.tensorflow import generator_leak, iterator_handles, strategy_pools
from safe_ml._fixes.tensorflow_io import s3_exit
from safe_ml._fixes.threads import thread_budget

FIXES = (
    strategy_pools.FIX,
    s3_exit.FIX,
    thread_budget.FIX,
    iterator_handles.FIX,
    mxnet_loader.FIX,
    mxnet_import.FIX,
    graph_leak.FIX,
    generator_leak.FIX,
    workers.FIX,
)
