"""The list of fixes. Each folder's ``__init__.py`` loads with ``safe_ml``, so it must import little."""

from safe_ml._fixes import (
    generator_leak,
    iterator_handles,
    keras_graph_leak,
    keras_workers,
    mxnet_import,
    mxnet_loader,
    s3_exit,
    strategy_pools,
    thread_budget,
)

FIXES = (
    strategy_pools.FIX,
    s3_exit.FIX,
    thread_budget.FIX,
    iterator_handles.FIX,
    mxnet_loader.FIX,
    mxnet_import.FIX,
    keras_graph_leak.FIX,
    generator_leak.FIX,
    keras_workers.FIX,
)
