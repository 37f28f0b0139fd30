"""The progress bar."""

from collections.abc import Callable
from typing import Any, Self


class Progress:
    """Counts a fit's iterations or, given a total, whole fits. It does nothing unless `shown`."""

    def __init__(self, shown: bool, name: str, total: int | None = None) -> None:
        self.bar: Any = None
        if shown:
            from tqdm.auto import tqdm

            self.bar = tqdm(
                desc=name, total=total, unit=" steps" if total is None else "fit", miniters=0
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.bar is not None:
            self.bar.close()

    @property
    def report(self) -> Callable[[float, float], None] | None:
        """What a solver tells of each step."""
        return None if self.bar is None else self._step

    def _step(self, loss: float, gap: float) -> None:
        self.note(f"loss={loss:.6g}, gap={gap:.0e}", advance=self.bar.total is None)

    def note(self, text: str | None = None, *, advance: bool = False) -> None:
        """Show a remark, count one more, or both."""
        if self.bar is not None:
            if text is not None:
                self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(int(advance))
