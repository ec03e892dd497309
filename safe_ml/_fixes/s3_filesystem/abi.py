"""TensorFlow's C interface for file system plugins, and the check that it is the one written here."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, Callable, Mapping

from safe_ml._core.fix import NotNeeded

_LIBRARY = "libtensorflow_cc.so.2"
_HEADER = "include/tensorflow/c/experimental/filesystem/filesystem_interface.h"
_REGISTER = (
    "_ZN10tensorflow23filesystem_registration28RegisterFilesystemPluginImplEPK23TF_FilesystemPluginInfo"
)


class Statistics(ctypes.Structure):
    _fields_ = (("length", c_int64), ("mtime_nsec", c_int64), ("is_directory", c_bool))


# A file is a structure of one word, which is the plugin's to fill.
_FILE = POINTER(c_size_t)
_STATUS = _FILESYSTEM = c_void_p
_ON_PATH = (None, _FILESYSTEM, c_char_p, _STATUS)
_ON_TWO_PATHS = (None, _FILESYSTEM, c_char_p, c_char_p, _STATUS)
_ON_FILE = (None, _FILE, _STATUS)
_OPEN = (None, _FILESYSTEM, c_char_p, _FILE, _STATUS)
_LIST = (c_int, _FILESYSTEM, c_char_p, POINTER(c_void_p), _STATUS)

# The leading members of each table, in order, as (result, *arguments). TensorFlow is told that size
# and leaves later members empty; those differ between releases that have the same ABI number.
TABLES: dict[str, dict[str, tuple[Any, ...]]] = {
    "TF_FilesystemOps": {
        "init": (None, _FILESYSTEM, _STATUS),
        "cleanup": (None, _FILESYSTEM),
        "new_random_access_file": _OPEN,
        "new_writable_file": _OPEN,
        "new_appendable_file": _OPEN,
        "new_read_only_memory_region_from_file": _OPEN,
        "create_dir": _ON_PATH,
        "recursively_create_dir": _ON_PATH,
        "delete_file": _ON_PATH,
        "delete_dir": _ON_PATH,
        "delete_recursively": (None, _FILESYSTEM, c_char_p, POINTER(c_uint64), POINTER(c_uint64), _STATUS),
        "rename_file": _ON_TWO_PATHS,
        "copy_file": _ON_TWO_PATHS,
        "path_exists": _ON_PATH,
        "paths_exist": (c_bool, _FILESYSTEM, c_void_p, c_int, c_void_p),
        "stat": (None, _FILESYSTEM, c_char_p, POINTER(Statistics), _STATUS),
        "is_directory": (c_bool, _FILESYSTEM, c_char_p, _STATUS),
        "get_file_size": (c_int64, _FILESYSTEM, c_char_p, _STATUS),
        "translate_name": (c_void_p, _FILESYSTEM, c_char_p),
        "get_children": _LIST,
        "get_matching_paths": _LIST,
    },
    "TF_RandomAccessFileOps": {
        "cleanup": (None, _FILE),
        "read": (c_int64, _FILE, c_uint64, c_size_t, c_void_p, _STATUS),
    },
    "TF_WritableFileOps": {
        "cleanup": (None, _FILE),
        "append": (None, _FILE, c_void_p, c_size_t, _STATUS),
        "tell": (c_int64, _FILE, _STATUS),
        "flush": _ON_FILE,
        "sync": _ON_FILE,
        "close": _ON_FILE,
    },
}
_TABLE_FIELDS = ("filesystem", "random_access_file", "writable_file", "read_only_memory_region")


class _Table(ctypes.Structure):
    _fields_ = (("abi", c_int), ("api", c_int), ("size", c_size_t), ("functions", c_void_p))


class _Scheme(ctypes.Structure):
    _fields_ = (("name", c_void_p), ("tables", _Table * len(_TABLE_FIELDS)))


class _Plugin(ctypes.Structure):
    _fields_ = (("count", c_size_t), ("schemes", c_void_p), ("allocate", c_void_p), ("free", c_void_p))


class Interface:
    """The loaded TensorFlow's side of the interface. Raises NotNeeded unless it is the known one."""

    def __init__(self, folder: str) -> None:
        if sys.platform != "linux" or os.uname().machine != "x86_64":
            raise NotNeeded("not applicable outside Linux on x86-64")
        try:
            with open(os.path.join(folder, _HEADER), encoding="utf-8") as header:
                check_header(header.read())
            # PyDLL keeps the GIL, which is cheaper for calls as short as these.
            library = ctypes.PyDLL(os.path.join(folder, _LIBRARY), os.RTLD_NOLOAD)
            self._register = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)((_REGISTER, library))
            self.set_status = ctypes.PYFUNCTYPE(None, _STATUS, c_int, c_char_p)(("TF_SetStatus", library))
        except (OSError, AttributeError) as error:
            raise NotNeeded(f"this TensorFlow cannot take a file system from Python: {error}") from None
        self._libc = ctypes.PyDLL(None)
        self._malloc = ctypes.PYFUNCTYPE(c_void_p, c_size_t)(("malloc", self._libc))
        self.copy_text = ctypes.PYFUNCTYPE(c_void_p, c_char_p)(("strdup", self._libc))

    def copy(self, value: Any) -> int:
        """Copy a ctypes value to memory that TensorFlow will free."""
        address: int = self._malloc(ctypes.sizeof(value) or 1)
        if not address:
            raise MemoryError
        ctypes.memmove(address, ctypes.byref(value), ctypes.sizeof(value))
        return address

    def register(self, scheme: bytes, tables: Mapping[str, Mapping[str, Callable[..., Any]]]) -> None:
        """Offer a scheme to TensorFlow. Its list of schemes tells whether it took it."""
        entry = _Scheme(self.copy_text(scheme))
        for table, (name, members) in zip(entry.tables, TABLES.items()):
            functions = (c_void_p * len(members))()
            for index, (member, signature) in enumerate(members.items()):
                if member in tables[name]:
                    function = ctypes.CFUNCTYPE(*signature)(tables[name][member])
                    # TensorFlow keeps the address until the process ends.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
                    functions[index] = ctypes.cast(function, c_void_p)
            table.size, table.functions = ctypes.sizeof(functions), self.copy(functions)
        allocate, free = (ctypes.cast(self._libc[name], c_void_p) for name in ("malloc", "free"))
        plugin = _Plugin(1, self.copy(entry), allocate, free)
        # C++ returns the status through a hidden first argument. Were a build to return it in a
        # register, it would take these zeros for the plugin, and refuse it.
        self._register(ctypes.byref(_Plugin()), ctypes.byref(plugin))


def check_header(text: str) -> None:
    """Raise NotNeeded unless TensorFlow's own header declares what this module does."""
    code = re.sub(r"//.*", "", text)
    bodies = dict(re.findall(r"typedef struct (\w+) \{([^{}]*)\}", code))
    numbers = re.findall(r"_OPS_ABI = (\d+);", code)
    if numbers != ["0"] * len(_TABLE_FIELDS):
        raise NotNeeded(f"this TensorFlow's file system ABI is {'.'.join(numbers) or 'unknown'}, not 0")
    for name, members in TABLES.items():
        found = re.findall(r"\(\*(\w+)\)\(([^)]*)\)", bodies.get(name, ""))[: len(members)]
        arities = [(member, arguments.count(",") + 1) for member, arguments in found]
        if arities != [(member, len(signature) - 1) for member, signature in members.items()]:
            raise NotNeeded(f"this TensorFlow's {name} is not the known one")
    fields = [f"{table}_ops{part}" for table in _TABLE_FIELDS for part in ("_abi", "_api", "_size", "")]
    for name, expected in (
        ("TF_FilesystemPluginOps", ["scheme", *fields]),
        ("TF_FilesystemPluginInfo", ["num_schemes", "ops", "plugin_memory_allocate", "plugin_memory_free"]),
    ):
        if re.findall(r"(\w+)(?:\)\([^)]*\))?;", bodies.get(name, "")) != expected:
            raise NotNeeded(f"this TensorFlow's {name} is not the known one")
