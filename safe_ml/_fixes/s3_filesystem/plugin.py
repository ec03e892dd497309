"""The functions that TensorFlow calls for an s3:// path, on whichever thread needs them.

Python's teardown still closes files, after it has emptied modules. So what a close needs is bound
to an object or a closure beforehand.
"""

from __future__ import annotations

import ctypes
import itertools
import sys
import threading
import weakref
from typing import Any, Callable

from safe_ml._core import forks
from safe_ml._fixes.s3_filesystem import FIX, abi, interrupts, lifetimes, tree
from safe_ml._fixes.s3_filesystem.calls import CALLS, LOCAL, READS, WRITES
from safe_ml._fixes.s3_filesystem.client import Location
from safe_ml._fixes.s3_filesystem.reader import Reader
from safe_ml._fixes.s3_filesystem.status import (
    CANCELLED,
    INTERNAL,
    OUT_OF_RANGE,
    READ_FAILURE,
    SIZE_READ,
    UNIMPLEMENTED,
    Failure,
)
from safe_ml._fixes.s3_filesystem.writer import Writer

_Arguments = Any


class Plugin:
    def __init__(self, interface: abi.Interface) -> None:
        self.enabled = False
        self._interface = interface
        self._handles = itertools.count(1)
        self._readers: dict[int, Reader] = {}
        self._writers: dict[int, Writer] = {}
        # The GFile or TFRecordWriter behind a handle, where there is one.
        self._owners: dict[int, weakref.ref[Any]] = {}
        self._lifetimes = lifetimes.Lifetimes(self._save_open_writers)
        forks.in_forked_child(self._disown_writers)

    def register(self) -> None:
        serve, on_paths = self._serve, self._on_paths
        make_directory = on_paths(WRITES, tree.make_directory)
        flush = serve(WRITES, lambda call: self._writers[call[0][0]].flush())
        copy_text = self._interface.copy_text
        filesystem = {
            "init": lambda *_: None,
            "cleanup": lambda *_: None,
            # The default drops the bucket and rewrites keys such as "a//b".
            "translate_name": interrupts.deferring_interrupts(lambda call: copy_text(call[1])),
            "new_random_access_file": serve(READS, self._open_reader),
            "new_writable_file": serve(WRITES, lambda call: self._open_writer(call, append=False)),
            "new_appendable_file": serve(WRITES, lambda call: self._open_writer(call, append=True)),
            "create_dir": make_directory,
            "recursively_create_dir": make_directory,
            "delete_file": on_paths(WRITES, tree.delete_file),
            "delete_dir": on_paths(WRITES, tree.delete_directory),
            "delete_recursively": serve(WRITES, self._delete_tree),
            "rename_file": on_paths(WRITES, tree.rename),
            "copy_file": on_paths(WRITES, tree.copy),
            "path_exists": on_paths(READS, tree.stat),
            "stat": serve(READS, self._stat),
            "is_directory": serve(READS, self._is_directory, failed=False),
            "get_file_size": serve(READS, lambda call: tree.stat(self._locate(call[1])).length, failed=0),
            "get_children": serve(READS, lambda call: self._list(call, tree.children), failed=-1),
            "get_matching_paths": serve(READS, lambda call: self._list(call, tree.glob), failed=-1),
        }
        readable = {
            "cleanup": serve(LOCAL, self._drop_reader, has_status=False),
            "read": serve(READS, self._read, failed=-1),
        }
        writable = {
            "cleanup": serve(LOCAL, self._drop_writer, has_status=False),
            "append": serve(LOCAL, self._append),
            "tell": serve(LOCAL, lambda call: self._writers[call[0][0]].size, failed=-1),
            "flush": flush,
            "sync": flush,
            "close": serve(WRITES, lambda call: self._writers[call[0][0]].close()),
        }
        self._interface.register(b"s3", dict(zip(abi.TABLES, (filesystem, readable, writable))))

    def _serve(
        self, kind: int, operation: Callable[[_Arguments], Any], failed: Any = None, has_status: bool = True
    ) -> Callable[..., Any]:
        """Make a callback that turns an exception into a status, its last argument, and returns `failed`."""
        calls, interrupted, lifetimes = CALLS, interrupts.interrupted, self._lifetimes
        set_status, get_ident, identity = self._interface.set_status, threading.get_ident, id
        is_local, failure_class, error_class, internal = kind == LOCAL, Failure, Exception, INTERNAL
        is_finalizing = sys.is_finalizing

        def report(call: _Arguments, code: int, message: str) -> None:
            if has_status:
                set_status(call[-1], code, message.encode(errors="replace"))

        def serve(call: _Arguments) -> Any:
            try:
                thread = get_ident()
                if calls.exiting_thread and calls.exiting_thread != thread:
                    calls.stop_if_daemon()
                calls.active[identity(call)] = (thread, kind)
                calls.started += 1
                if thread in interrupted and not is_local:
                    raise Failure(CANCELLED, "interrupted")
                return operation(call)
            except failure_class as failure:
                report(call, failure.code, f"{failure}")
                return failed
            except error_class as error:
                if not is_finalizing():
                    interrupts.pass_on_if_from_handler(error)
                report(call, internal, f"s3-filesystem: {error!r}")
                return failed
            finally:
                calls.active.pop(identity(call), None)
                if lifetimes.postponed:
                    lifetimes.destroy_postponed()
                if calls.exiting_thread and calls.exiting_thread != get_ident():
                    calls.stop_if_daemon()

        return interrupts.deferring_interrupts(serve)

    def _on_paths(self, kind: int, operation: Callable[..., object]) -> Callable[..., Any]:
        return self._serve(kind, lambda call: operation(*map(self._locate, call[1:-1])))

    def _locate(self, path: bytes) -> Location:
        if not self.enabled:
            raise Failure(UNIMPLEMENTED, "File system scheme 's3' not implemented: s3-filesystem is off")
        self._lifetimes.start()
        return Location.parse(path)

    def _stat(self, call: _Arguments) -> None:
        call[2][0] = abi.Statistics(*tree.stat(self._locate(call[1])))

    def _is_directory(self, call: _Arguments) -> bool:
        tree.check_is_directory(self._locate(call[1]))
        return True

    def _list(self, call: _Arguments, find: Callable[[Location], list[str]]) -> int:
        names = [self._interface.copy_text(name.encode()) for name in find(self._locate(call[1]))]
        call[2][0] = self._interface.copy((ctypes.c_void_p * len(names))(*names))
        return len(names)

    def _delete_tree(self, call: _Arguments) -> None:
        _, path, undeleted_files, undeleted_directories, _ = call
        undeleted_files[0], undeleted_directories[0] = 0, 1
        tree.delete_tree(self._locate(path))
        undeleted_directories[0] = 0

    def _open_reader(self, call: _Arguments) -> None:
        reader = Reader(self._locate(call[1]).as_object())
        self._readers[self._new_handle(call[2], _python_owner())] = reader

    def _open_writer(self, call: _Arguments, *, append: bool) -> None:
        owner = _python_owner()
        writer = Writer(self._locate(call[1]).as_object(), append=append, keep_unclosed=owner is not None)
        self._writers[self._new_handle(call[2], owner)] = writer

    def _new_handle(self, file: Any, owner: object) -> int:
        handle = file[0] = next(self._handles)
        if owner is not None:
            self._owners[handle] = weakref.ref(owner)
        return handle

    def _owner(self, handle: int) -> Any:
        reference = self._owners.get(handle)
        return reference and reference()

    def _read(self, call: _Arguments) -> int:
        file, offset, count, address, status = call
        owner = self._owner(file[0])
        notes = {} if owner is None else vars(owner)
        try:
            done = self._readers[file[0]].read_into(address, offset, count)
        except Failure as failure:
            notes[READ_FAILURE] = (failure.code, str(failure))
            raise
        notes.pop(READ_FAILURE, None)
        notes[SIZE_READ] = self._readers[file[0]].size
        if done < count:
            self._interface.set_status(status, OUT_OF_RANGE, b"Read fewer bytes than requested")
        return done

    def _append(self, call: _Arguments) -> None:
        file, address, count, _ = call
        # A view, since a copy of a large tensor would double its memory.
        data = memoryview(_ANY_BYTES.from_address(address or 0))[:count]
        self._writers[file[0]].append(data, call)

    def _drop_reader(self, call: _Arguments) -> None:
        self._readers.pop(call[0][0], None)
        self._owners.pop(call[0][0], None)

    def _drop_writer(self, call: _Arguments) -> None:
        self._owners.pop(call[0][0], None)
        writer = self._writers.pop(call[0][0], None)
        if writer:
            try:
                self._save_unclosed(writer)
            finally:
                writer.discard()

    def _save_unclosed(self, writer: Writer) -> None:
        try:
            if writer.awaits_saving:
                writer.flush()
        except Failure as failure:
            FIX.report.warn(f"a file was never closed, and what was written to it is lost: {failure}")

    def _save_open_writers(self) -> None:
        from tensorflow.python.framework.errors_impl import OpError
        from tensorflow.python.lib.io.tf_record import TFRecordWriter

        for handle, writer in self._writers.copy().items():
            owner = self._owner(handle)
            if not (isinstance(owner, TFRecordWriter) and writer.awaits_saving):
                self._save_unclosed(writer)
                continue
            try:
                owner.close()  # It holds the end of a compressed stream.
            except OpError as error:
                FIX.report.warn(
                    f"a file was never closed, and what was written to it is lost: {error.message}"
                )

    def _disown_writers(self) -> None:
        for writer in self._writers.values():
            writer.disown()


# One type for every length, because ctypes makes a class for each.
_ANY_BYTES = ctypes.c_char * (1 << 48)


def _python_owner() -> object:
    """The GFile or TFRecordWriter whose method has called into TensorFlow, if any."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    if frame and frame.f_globals.get("__name__", "").startswith("tensorflow.python.lib.io."):
        return frame.f_locals.get("self")
    return None
