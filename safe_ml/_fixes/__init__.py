"""The list of fixes. Each folder's ``__init__.py`` loads with ``safe_ml``, so it must import little."""

from safe_ml._fixes import (
    fork_hang,
    generator_leak,
    heap_trim,
    iterator_handles,
    keras_graph_leak,
    keras_workers,
    mxnet_import,
    mxnet_loader,
    ray_workers,
    s3_exit,
    s3_filesystem,
    strategy_pools,
    thread_budget,
    torch_loader,
)

FIXES = (
    strategy_pools.FIX,
    s3_filesystem.FIX,  # Before s3-exit, which asks whether s3:// is served.
    s3_exit.FIX,
    thread_budget.FIX,
    iterator_handles.FIX,
    mxnet_loader.FIX,
    mxnet_import.FIX,
    keras_graph_leak.FIX,
    generator_leak.FIX,
    keras_workers.FIX,
    torch_loader.FIX,
    ray_workers.FIX,
    heap_trim.FIX,
    fork_hang.FIX,
)
