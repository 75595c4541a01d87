"""Marks each Orbax save from its request to its commit, and each restore."""

from collections import defaultdict, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rankwatch.probes.saves import Transfer, saves
from rankwatch.safety.patching import observe, when_imported
from rankwatch.session.session import Session

_PART = "the orbax saves"
_V1 = "orbax.checkpoint.experimental.v1._src"


class OrbaxSaves:
    def __init__(self, session: Session) -> None:
        self._session = session
        # By folder, oldest first: saves that a background thread has yet to commit.
        self._uncommitted: dict[str, deque[Transfer]] = defaultdict(deque)
        when_imported("orbax.checkpoint", _PART, self._follow_checkpointers)
        when_imported(f"{_V1}.saving.execution", _PART, self._follow_functions)

    def _follow_checkpointers(self, orbax: ModuleType) -> None:
        from orbax.checkpoint._src.checkpointers import async_checkpointer

        observe(async_checkpointer, "_background_wait_for_commit_futures", _PART, self._on_commit)
        observe(orbax.AsyncCheckpointer, "save", _PART, self._on_async_save)
        observe(orbax.Checkpointer, "save", _PART, self._on_save)
        observe(orbax.Checkpointer, "restore", _PART, self._on_restore)

    def _follow_functions(self, execution: ModuleType) -> None:
        observe(execution, "save_checkpointables_impl", _PART, self._on_function_save)

    def _on_save(self, _checkpointer: Any, directory: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        return saves(self._session).begin_save(directory).end

    def _on_restore(self, _checkpointer: Any, directory: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        return saves(self._session).begin_load(directory).end

    def _on_async_save(self, _checkpointer: Any, directory: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        from etils.epath import Path

        save, folder = saves(self._session).begin_save(directory), str(Path(directory))
        self._uncommitted[folder].append(save)

        def returned(outcome: Any) -> None:
            save.unblock()
            if isinstance(outcome, BaseException):
                self._uncommitted[folder].remove(save)
                save.end(outcome)

        return returned

    def _on_commit(self, directory: Any, *_: Any, **__: Any) -> Callable[[Any], None] | None:
        waiting = self._uncommitted.get(str(directory))
        if not waiting:
            return None
        save = waiting.popleft()
        if not waiting:
            del self._uncommitted[str(directory)]
        return save.end

    def _on_function_save(self, path: Any, *_: Any, **options: Any) -> Callable[[Any], None] | None:
        # A partial save becomes a checkpoint only later, under another name.
        if options.get("partial_save"):
            return None
        save = saves(self._session).begin_save(path)

        def returned(response: Any) -> None:
            if isinstance(response, BaseException):
                save.end(response)
                return
            if options.get("async_origin"):
                save.unblock()
            response.on_complete(save.end)

        return returned
