"""Import this module to turn on every fix, before or after the frameworks' own imports."""

from safe_ml._control import patch_implicitly

patch_implicitly()
