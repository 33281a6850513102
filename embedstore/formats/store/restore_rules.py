"""Decides which row gets the work of a departed one. The work belongs to the picture, so bytes count before names.

1. The very row is back: the same uri with the same bytes.
2. Its bytes have newly turned up under another name. Whatever has taken its old name then loses the work.
3. Other bytes have newly turned up at its uri, as when a photo is edited. They get the work on loan.
4. The store has had a copy of its bytes all along.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from embedstore.formats.store.departed import Status
from embedstore.formats.store.identity import likeness

MAX_COMPARED = 200  # of the rows with one content, since a placeholder image may have a million
UNPLACED = (Status.WAITING, Status.OVERDUE)  # the statuses of work that no row has


@dataclass(eq=False)
class Candidate:
    """A row of the store that has the uri or the bytes of some departed row."""

    number: int  # its position among the candidates
    uri: str
    content_hash: str
    arrived: datetime  # when it got these bytes
    has_work: bool


@dataclass(eq=False)
class Departure:
    """The records of one uri with one content. There are several if it has left several times.

    `time`, `since`, `successor` and `status` are as in `departed.DEPARTURE_TYPE`.
    """

    uri: str
    content_hash: str
    time: datetime
    since: datetime
    successor: str | None
    status: Status
    records: list[int] = field(default_factory=list)  # their row numbers
    is_back: bool = False  # the store has this uri with these bytes again


@dataclass
class Inheritance:
    """Which rows gain the work of which departures, and which rows lose work that they had on loan."""

    gains: list[tuple[Candidate, Departure]] = field(default_factory=list)
    losses: list[tuple[Candidate, Departure]] = field(default_factory=list)


class RestoreRules:
    """Applies the rules to a set of departures, the newest first."""

    def __init__(self, departures: list[Departure], candidates: list[Candidate], last_run: datetime) -> None:
        self._last_run = last_run
        self._departed_hashes = {departure.content_hash for departure in departures}
        self._departures = sorted(departures, key=lambda departure: departure.time, reverse=True)
        self._by_uri = {row.uri: row for row in candidates}
        self._by_content: dict[str, list[Candidate]] = defaultdict(list)  # the newest first
        for row in sorted(candidates, key=lambda row: row.arrived, reverse=True):
            self._by_content[row.content_hash].append(row)
        self._claimed: set[Candidate] = set()  # the rows whose picture is known
        self._inheritance = Inheritance()

    def apply(self) -> Inheritance:
        """Goes through the rules in order, and updates each departure's status."""
        # The rules change statuses, so these groups are formed first.
        lent = [departure for departure in self._departures if departure.status is Status.LENT]
        placed = [departure for departure in self._departures if departure.status not in UNPLACED]
        unplaced = self._still_unplaced()

        for departures in (unplaced, placed):  # work that no row has gets the first choice of rows
            for departure in departures:
                self._return_to_same_row(departure)
            for departure in departures:
                self._follow_bytes(departure)
        for departure in lent:
            self._recall_loan(departure)
        for departure in self._still_unplaced():
            self._lend_to_name(departure)
        for departure in self._still_unplaced():
            self._give_to_copy(departure)
        return self._inheritance

    def _still_unplaced(self) -> list[Departure]:
        return [departure for departure in self._departures if departure.status in UNPLACED and not departure.is_back]

    def _return_to_same_row(self, departure: Departure) -> None:
        """Applies rule 1: the same uri has the same bytes again."""
        row = self._by_uri.get(departure.uri)
        if not row or row.content_hash != departure.content_hash:
            return
        departure.is_back = True
        # Work that has lived on in another row may have changed there, and so counts only if nothing newer comes.
        if departure.status in UNPLACED or row not in self._claimed:
            self._claim(row, departure)

    def _follow_bytes(self, departure: Departure) -> None:
        """Applies rule 2: its bytes have newly turned up under another name."""
        if departure.is_back or departure.status is Status.GIVEN:
            return
        new_rows = [row for row in self._unclaimed_copies(departure) if row.arrived >= departure.since]
        if new_rows:
            self._give_to_likeliest(departure, new_rows)

    def _recall_loan(self, departure: Departure) -> None:
        """Takes lent work back if its own bytes have turned up, or if the borrower has proved to be another picture."""
        borrower = self._by_uri.get(departure.uri)
        if not borrower or borrower.content_hash != departure.successor:
            return
        if departure.status is Status.GIVEN or borrower in self._claimed:
            self._inheritance.losses.append((borrower, departure))
            if departure.status is Status.LENT:
                departure.status = Status.WAITING

    def _lend_to_name(self, departure: Departure) -> None:
        """Applies rule 3: other bytes have newly turned up at its uri."""
        row = self._by_uri.get(departure.uri)
        if not row or row in self._claimed or row.arrived < departure.since:
            return
        if max(row.arrived, departure.time) < self._last_run:
            return  # an earlier run has decided against it
        if row.content_hash in self._departed_hashes:
            return  # it is another picture, which has moved here
        oldest_copies = self._by_content[row.content_hash][-MAX_COMPARED:]
        if any(copy is not row and copy.has_work and copy.arrived < departure.since for copy in oldest_copies):
            return  # it is a copy of another picture, and no edit of this one
        self._claim(row, departure)
        departure.status = Status.LENT
        departure.successor = row.content_hash

    def _give_to_copy(self, departure: Departure) -> None:
        """Applies rule 4: any row with its bytes gets the work, and an unclaimed one is preferred."""
        copies = self._unclaimed_copies(departure)
        if not copies:
            copies = self._by_content[departure.content_hash][:MAX_COMPARED]
        if copies:
            self._give_to_likeliest(departure, copies)

    def _unclaimed_copies(self, departure: Departure) -> list[Candidate]:
        """Returns the newest rows that have the departure's bytes and are not claimed."""
        copies = self._by_content[departure.content_hash]
        if len(copies) > MAX_COMPARED:
            # Claimed rows are deleted from the front of a long list, so that the rows behind them get their turn.
            front = slice(2 * MAX_COMPARED)
            copies[front] = [row for row in copies[front] if row not in self._claimed]
        return [row for row in copies[:MAX_COMPARED] if row not in self._claimed]

    def _give_to_likeliest(self, departure: Departure, rows: list[Candidate]) -> None:
        """Gives the work to the row whose uri is most alike. Among equals, a row without work is preferred."""
        heir = max(rows, key=lambda row: (likeness(departure.uri, row.uri), not row.has_work))
        self._claim(heir, departure)
        departure.status = Status.GIVEN

    def _claim(self, row: Candidate, departure: Departure) -> None:
        self._inheritance.gains.append((row, departure))
        self._claimed.add(row)
