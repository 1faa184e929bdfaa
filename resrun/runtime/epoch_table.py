"""The table of epochs that a terminal and a notebook show while a model trains."""

from resrun.runtime.observer import ScoredEpoch

_ROW = "{:>7}  {:>5}  {:>6}  {:>8}  {:>8}  {:>9}  {}"


class EpochTable:
    def __init__(self) -> None:
        self._first: ScoredEpoch | None = None

    def lines(self, epoch: ScoredEpoch) -> list[str]:
        """The epoch's row, after the header if it is the first."""
        if not (epoch.epochs and (self._first or epoch.score or epoch.number)):
            return []
        lines = []
        if not self._first:
            scores = ("val loss", f"val {epoch.measure}") if epoch.score else ("", "")
            lines.append("\n" + _ROW.format("epoch", "size", "loss", "images/s", *scores, "").rstrip())
        first = self._first = self._first or epoch
        training = (epoch.size, f"{epoch.loss:.3f}", f"{epoch.images_per_second:.1f}") if epoch.number else ("",) * 3
        scores = (f"{epoch.score[0]:.3f}", f"{epoch.score[1]:.1%}") if epoch.score else ("", "")
        note = "before fine-tuning" if not epoch.number else "kept" * bool(epoch.kept and epoch.score)
        if epoch.score and first.score and epoch.size < first.size and epoch.score[1] < first.score[1]:
            note = "dips on small images"  # early epochs train on those, and are scored on full ones
        return [*lines, _ROW.format(f"{epoch.number:.4g}/{epoch.epochs}", *training, *scores, note).rstrip()]
