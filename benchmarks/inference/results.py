"""What a comparison found, as it is saved and as it is printed."""

from collections.abc import Iterator

from pydantic import BaseModel

ACCURACY_MARGIN = 0.005
MIN_TEXTS = 1000  # at which the margin is five texts


class Command(BaseModel):
    cold_start: float  # seconds
    texts: int
    seconds: float
    memory: int  # bytes


class Figures(BaseModel):
    name: str
    ours: bool
    precision: str
    accuracy: float
    agreement: float  # with the most precise engine that has the same head
    bulk: float  # texts a second
    single: float  # texts a second, at the mean latency
    share_of_peak: float | None
    cold_start: float
    memory: int
    settings: dict[str, str]
    command: Command | None = None


class Results(BaseModel):
    base: str
    method: str
    data: str
    texts: int
    single_texts: int
    mean_tokens: float
    threads: int
    peaks: dict[str, float]
    versions: dict[str, str]
    engines: list[Figures]

    def keeps_accuracy(self, engine: Figures) -> bool:
        """Whether int8 is as good as the worst engine in floating point with the same head."""
        floats = [e for e in self.engines if e.ours == engine.ours and e.precision != "int8"]
        return not floats or engine.accuracy >= min(e.accuracy for e in floats) - ACCURACY_MARGIN

    def lines(self) -> Iterator[str]:
        yield (
            f"{self.base}, {self.method}, on {self.data}: {self.texts:,} texts of "
            f"{self.mean_tokens:.1f} tokens, {self.single_texts} alone; {self.threads} threads"
        )
        peaks = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in self.peaks.items())
        yield f"Peak, in billions of operations a second: {peaks}\n"
        yield f"{'':22} Accuracy  Agrees  Bulk/s  Alone/s  Of peak  Cold start  Memory"
        for e in self.engines:
            share = f"{e.share_of_peak:.0%}" if e.share_of_peak else ""
            yield (
                f"{e.name:22} {e.accuracy:8.1%} {e.agreement:7.1%} {e.bulk:7.1f} {e.single:8.1f} "
                f"{share:>8} {e.cold_start:9.1f} s {e.memory / 1e9:4.1f} GB"
            )
        if self.texts < MIN_TEXTS:
            yield "These are too few texts to judge accuracy by: give more rows or --seconds."
        yield ""
        for e in self.engines:
            yield from (f"{e.name}, {mode}: {how}" for mode, how in e.settings.items() if how)
        for e in self.engines:
            if e.ours:
                yield f"\n{e.name} ran in {e.precision}"
                yield from self._about(e)

    def _about(self, ours: Figures) -> Iterator[str]:
        if not self.keeps_accuracy(ours):
            yield "  It does NOT keep its own accuracy in floating point"
        if ran := ours.command:
            yield (
                f"  The command: first answer in {ran.cold_start:.1f} s; {ran.texts:,} texts in "
                f"{ran.seconds:.1f} s, {ran.texts / ran.seconds:.1f}/s; {ran.memory / 1e9:.1f} GB"
            )
        for peer in (e for e in self.engines if not e.ours):
            bulk, single = ours.bulk / peer.bulk, ours.single / peer.single
            line = f"  {bulk:.2f}x {peer.name} in bulk, {single:.2f}x alone"
            if not self.keeps_accuracy(peer):
                line += ", but this peer loses accuracy"
            elif ours.accuracy < peer.accuracy - ACCURACY_MARGIN:
                line += ", but this peer is more accurate"
            yield line
