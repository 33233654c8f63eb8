"""How large a batch of each shape may be, after batches have run out of memory."""

from dataclasses import dataclass

FIRST_PATIENCE = 8
MOST_PATIENCE = 1024
_SHAPES_REMEMBERED = 1000


@dataclass(slots=True)
class _Limit:
    size: int
    # The cause may have been one long prompt, so after this many full batches it grows again.
    patience: int = FIRST_PATIENCE
    fitted: int = 0


class Memory:
    def __init__(self) -> None:
        self._limits: dict[str, _Limit] = {}

    def batch_size(self, shape: str, most: int) -> int:
        return min(self._limits[shape].size, most) if shape in self._limits else most

    def ran_out(self, shape: str, size: int) -> None:
        if size == 1:  # It was that request, then, and not the size of its batches.
            self._limits.pop(shape, None)
            return
        limit = self._limits.setdefault(shape, _Limit(size))
        if size <= limit.size:
            patience = min(limit.patience * 2, MOST_PATIENCE)
            self._limits[shape] = _Limit(size // 2, patience)
        if len(self._limits) > _SHAPES_REMEMBERED:
            del self._limits[next(iter(self._limits))]

    def fitted(self, shape: str, size: int) -> None:
        limit = self._limits.get(shape)
        if limit and size >= limit.size:
            limit.fitted += 1
            if limit.fitted >= limit.patience:
                limit.size, limit.fitted = limit.size + (limit.size + 1) // 2, 0
