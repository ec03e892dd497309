"""The list of fixes. Every module named here loads with ``safe_ml``, so it must import little."""

from safe_ml._fixes.tensorflow import strategy_pools

FIXES = (strategy_pools.FIX,)
