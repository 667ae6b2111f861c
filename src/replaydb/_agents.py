"""How a row says that its buffer needs more columns."""

from typing import Any

from replaydb.errors import SchemaError
from replaydb.schema import Path


class NewAgents(SchemaError):
    """The rows need columns that the buffer does not have yet.

    Attributes:
        values: The new keys' values, by path.
        presences: By agent, the presence that it had in all the rows before.
    """

    def __init__(self, values: dict[Path, Any], presences: dict[str, int]) -> None:
        names = list(dict.fromkeys([*(path[-1] for path in values), *presences]))
        super().__init__(f"the agents {names} come or go, and only the buffer's owner can add their fields")
        self.values, self.presences = values, presences

    def __reduce__(self) -> tuple[Any, ...]:
        return NewAgents, (self.values, self.presences)
