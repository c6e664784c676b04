"""An audit's results, and the sentences that describe them."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

from ctxviolence.support.serialization import Key, from_dict, to_dict

ProbeInput = Literal["metadata", "still", "box-height", "boxes", "context", "whole"]

_PROBE_DESCRIPTIONS: dict[ProbeInput, str] = {
    "metadata": "The metadata alone (length, frame rate and size)",
    "still": "A 24×24 thumbnail of the first frame",
    "box-height": "The mean height of the people's boxes alone, which measures the zoom,",
    "boxes": "For comparison, a summary of the boxes (count, size, position, overlap and speed)",
    "context": "The context alone, with the people masked out,",
    "whole": "For comparison, the unmasked video",
}
# These inputs include the people's motion, which is evidence of violence and so is not leakage.
_COMPARISON_INPUTS: tuple[ProbeInput, ...] = ("boxes", "whole")
_LEAK_MARGIN = 0.05  # above chance; in a large dataset even a negligible leak is significant
_MAX_EXAMPLE_PAIRS = 3


@dataclass(frozen=True)
class Duplicate:
    """Two clips that show the same footage.

    Attributes
    ----------
    clip : str
        The name of a clip in the audited dataset.
    other : str
        The name of its duplicate.
    other_dataset : str or None
        The dataset that contains `other`, or None if it is the audited one.
    exact : bool
        Whether the files are byte-identical, rather than re-encoded, resized or trimmed.
    opposite_labels : bool
        Whether one is labelled violent and the other is not.
    across_splits : bool
        Whether they are in different official splits of the same dataset.
    """

    clip: Annotated[str, Key("clip")]
    other: Annotated[str, Key("other")]
    other_dataset: Annotated[str | None, Key("other_dataset")]
    exact: Annotated[bool, Key("exact")]
    opposite_labels: Annotated[bool, Key("opposite_labels")]
    across_splits: Annotated[bool, Key("across_splits")]


@dataclass(frozen=True)
class Probe:
    """The accuracy of a classifier on one input that should not predict the label.

    Attributes
    ----------
    clue : {"metadata", "still", "box-height", "boxes", "context", "whole"}
        The input: length, frame rate and size; a 24 × 24 thumbnail of the first frame; the mean
        height of the tracked boxes; statistics of their count, size, position, overlap and speed;
        the video with the people masked out; or the unmasked video.
    accuracy : float
        Cross-validated balanced accuracy. Chance is 0.5.
    low, high : float
        Its 99 % confidence interval.
    leaks : bool
        Whether the input leaks the label: `accuracy` is over 0.55 and `low` is over 0.5.
        Always False for ``"boxes"`` and ``"whole"``, which are given for comparison.
    """

    clue: Annotated[ProbeInput, Key("clue")]
    accuracy: Annotated[float, Key("accuracy")]
    low: Annotated[float, Key("low")]
    high: Annotated[float, Key("high")]

    @property
    def leaks(self) -> bool:
        is_above_chance = self.low > 0.5 and self.accuracy > 0.5 + _LEAK_MARGIN
        return is_above_chance and self.clue not in _COMPARISON_INPUTS


@dataclass(frozen=True)
class Audit:
    """The findings for one dataset.

    Attributes
    ----------
    dataset : str
        The dataset's name.
    violent, non_violent : int
        The number of checked clips in each class.
    duplicates : list of Duplicate
        The pairs within this dataset, and those shared with the other audited datasets.
    probes : list of Probe
        One for each input that was tested. Empty if a class has too few clips.
    notes : list of str
        The checks that were skipped, with the causes.
    leaks : list of str
        The `clue` of each probe that leaks the label.
    """

    dataset: Annotated[str, Key("dataset")]
    violent: Annotated[int, Key("violent")]
    non_violent: Annotated[int, Key("non_violent")]
    duplicates: Annotated[list[Duplicate], Key("duplicates")]
    probes: Annotated[list[Probe], Key("probes")]
    notes: Annotated[list[str], Key("notes")]

    @property
    def leaks(self) -> list[ProbeInput]:
        return [probe.clue for probe in self.probes if probe.leaks]

    def sentences(self) -> list[str]:
        """Describe the findings in plain English, as the report does.

        Returns
        -------
        list of str
            The sentences, ending with a conclusion.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> audit = cv.audit("data/toy", context=False, out=None).audits[0]
        >>> audit.sentences()[0]
        '8 violent and 8 non-violent clips were checked.'
        """
        return [
            f"{self.violent} violent and {self.non_violent} non-violent clips were checked.",
            *self._describe_duplicates(),
            *map(_describe_probe, self.probes),
            *self.notes,
            self._format_conclusion(),
        ]

    def _describe_duplicates(self) -> list[str]:
        pairs = self.duplicates
        internal = [pair for pair in pairs if pair.other_dataset is None]
        pairs_by_kind = {
            "byte-identical": [pair for pair in internal if pair.exact],
            "the same footage re-encoded, resized or trimmed": [p for p in internal if not p.exact],
            "shared with another dataset": [pair for pair in pairs if pair.other_dataset],
            "duplicated across the official splits": [p for p in internal if p.across_splits],
            "duplicated with opposite labels": [pair for pair in pairs if pair.opposite_labels],
        }
        sentences = [_describe_pairs(kind, items) for kind, items in pairs_by_kind.items() if items]
        return sentences or ["No exact or near-duplicate clips were found."]

    def _format_conclusion(self) -> str:
        if self.leaks:
            max_accuracy = max(probe.accuracy for probe in self.probes if probe.leaks)
            return (
                f"So an accuracy of up to {max_accuracy:.0%} on this dataset is no evidence that "
                "a method detects violence."
            )
        if not self.probes:
            return "Label leakage could not be measured."
        upper_bound = max(
            probe.high for probe in self.probes if probe.clue not in _COMPARISON_INPUTS
        )
        return f"No label leakage was detected; the highest upper bound is {upper_bound:.0%}."

    def to_json(self) -> str:
        """Serialise the audit, in the store's format.

        Returns
        -------
        str
            JSON that `from_json` reads.
        """
        return json.dumps(to_dict(self))

    @staticmethod
    def from_json(text: str) -> Audit:
        """Read a serialised audit.

        Parameters
        ----------
        text : str
            JSON from `to_json`.

        Returns
        -------
        Audit
            Equal to the audit that was serialised.

        Examples
        --------
        >>> import ctxviolence as cv
        >>> audit = cv.audit("data/toy", context=False, out=None).audits[0]
        >>> audit.from_json(audit.to_json()) == audit
        True
        """
        return from_dict(Audit, json.loads(text))


def _describe_pairs(kind: str, pairs: list[Duplicate]) -> str:
    subject = "1 pair of clips is" if len(pairs) == 1 else f"{len(pairs)} pairs of clips are"
    separator = ", such as" if len(pairs) > _MAX_EXAMPLE_PAIRS else ":"
    examples = "; ".join(map(_format_pair, pairs[:_MAX_EXAMPLE_PAIRS]))
    return f"{subject} {kind}{separator} {examples}."


def _format_pair(pair: Duplicate) -> str:
    suffix = f" of {pair.other_dataset}" if pair.other_dataset else ""
    return f"{pair.clip} and {pair.other}{suffix}"


def _describe_probe(probe: Probe) -> str:
    description = _PROBE_DESCRIPTIONS[probe.clue]
    estimate = f"{probe.accuracy:.0%} ({probe.low:.0%} to {probe.high:.0%})"
    if probe.clue in _COMPARISON_INPUTS:
        return f"{description} scores {estimate}."
    conclusion = "leaks the label" if probe.leaks else "is not clearly better than chance"
    return f"{description} {conclusion}: {estimate}."
