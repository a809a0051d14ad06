"""Telling which rows a calibration text already has, by their words: format, order, case and chunking do not matter."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from shrinklab.data import texts
from shrinklab.data.tokens import CalibrationText, HeldoutText
from shrinklab.errors import LabError

Finding = Literal["new", "seen", "boilerplate"]
PHRASE = 8  # words
SHORTEST_PHRASE = 4  # a row of fewer words occurs in any large text by chance
MOST_WORDS = 1024  # of a held-out row: more than are measured
BOILERPLATE = 4  # a phrase in this many rows of the two texts is a system prompt, a header or the like
LONG_PASSAGE = 50  # phrases
MOST_SEEN = 0.1  # the share of held-out rows that may be left out, as the duplicates between a data set's splits are
# Thai, Japanese and Chinese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")


def without_seen(heldout: HeldoutText, calibration: CalibrationText) -> HeldoutText:
    """Return the held-out rows that calibration could not have seen. Refuses the text if it could have seen many."""
    rows, source = heldout.passages(), calibration.config.calibration_data
    found = compare(rows, calibration.rows)
    kept = [row for row, finding in zip(rows, found, strict=True) if finding == "new"]
    left_out = len(rows) - len(kept)
    if found.count("seen") > MOST_SEEN * len(rows) or left_out > len(kept):
        raise LabError(
            f"heldout_data {heldout.source} is not held out: {left_out} of its {len(rows)} rows are wholly or partly "
            f"in the calibration text, {source}, which would flatter the model. Set heldout_data to other text."
        )
    return replace(heldout, rows=kept, checked_against=source, left_out=left_out)


def compare(rows: list[texts.Row], calibration: Iterable[texts.Row]) -> list[Finding]:
    """Tell for each row whether it is new, seen in the calibration text, or nothing but boilerplate that it shares.

    A row is seen if that text has all of it, a third of it, or a long passage of it, not counting boilerplate.
    Only the phrases of `rows` are kept in memory, and the calibration text is read once.
    """
    by_row = [_words(_text(row)[: 32 * MOST_WORDS])[:MOST_WORDS] for row in rows]
    sizes = [max(SHORTEST_PHRASE, min(PHRASE, len(words))) for words in by_row]
    phrases = [set(_phrases(words, size)) for words, size in zip(by_row, sizes, strict=True)]
    here = Counter(phrase for each in phrases for phrase in each)
    there = _count(set(here), set(sizes), calibration)

    def finding(row: set[int]) -> Finding:
        own = [phrase for phrase in row if here[phrase] + there[phrase] < BOILERPLATE]
        if row and row <= there.keys():
            return "seen" if own else "boilerplate"
        shared = sum(phrase in there for phrase in own)
        return "seen" if shared >= min(LONG_PASSAGE, max(PHRASE, len(own) / 3)) else "new"

    return list(map(finding, phrases))


def _count(wanted: set[int], sizes: set[int], rows: Iterable[texts.Row]) -> Counter[int]:
    """Count the rows in which each wanted phrase ends. It may start in an earlier row."""
    counts: Counter[int] = Counter()
    before: list[str] = []
    for row in rows:
        words = _words(_text(row))
        for size in sizes:
            counts.update(wanted.intersection(_phrases(before[1 - size :] + words, size)))
        before = (before + words[-PHRASE:])[-PHRASE:]
    return counts


def _phrases(words: list[str], size: int) -> Iterator[int]:
    return map(hash, zip(*(words[start:] for start in range(size)), strict=False))


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _text(row: texts.Row) -> str:
    """Return a row's text, and a chat's without its system prompt."""
    if "messages" not in row:
        return texts.as_text(row)
    return texts.as_text({"messages": [message for message in row["messages"] if message["role"] != "system"]})
