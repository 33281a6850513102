"""Which row gets the work of a departed one. The work belongs to the picture, so bytes count before names.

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

MOST_COMPARED = 200  # of the rows with one content, since a placeholder may have a million
HOMELESS = (Status.WAITING, Status.OVERDUE)


@dataclass(eq=False)
class Candidate:
    """A row of the store that has the uri or the bytes of some departed row."""

    number: int
    uri: str
    content_hash: str
    arrived: datetime  # when it got these bytes
    has_work: bool


@dataclass(eq=False)
class Departure:
    """The records of one uri with one content. There are several if it has left several times."""

    uri: str
    content_hash: str
    time: datetime
    since: datetime
    successor: str | None
    status: Status
    records: list[int] = field(default_factory=list)
    is_back: bool = False


@dataclass
class Inheritance:
    gains: list[tuple[Candidate, Departure]] = field(default_factory=list)
    losses: list[tuple[Candidate, Departure]] = field(default_factory=list)  # of work that a row had on loan


class RestoreRules:
    """Goes through the rules in order, and updates each departure's status."""

    def __init__(self, departures: list[Departure], candidates: list[Candidate], last_run: datetime) -> None:
        self._last_run = last_run
        self._departed_bytes = {each.content_hash for each in departures}
        self._departures = sorted(departures, key=lambda each: each.time, reverse=True)
        self._by_uri = {row.uri: row for row in candidates}
        self._by_content: dict[str, list[Candidate]] = defaultdict(list)
        for row in sorted(candidates, key=lambda row: row.arrived, reverse=True):
            self._by_content[row.content_hash].append(row)
        self._claimed: set[Candidate] = set()  # the rows whose picture is known
        self._result = Inheritance()

    def find(self) -> Inheritance:
        loans = [(each, self._borrower(each)) for each in self._departures if each.status is Status.LENT]
        homeless = [each for each in self._departures if each.status in HOMELESS]
        others = [each for each in self._departures if each.status not in HOMELESS]
        for departures in (homeless, others):
            left = [each for each in departures if not self._is_back(each)]
            for departure in left:
                self._follow_bytes(departure)
        for departure, borrower in loans:
            if borrower and (departure.status is Status.GIVEN or borrower in self._claimed):
                self._result.losses.append((borrower, departure))
                if departure.status is Status.LENT:
                    departure.status = Status.WAITING
        for rule in (self._lend_to_name, self._give_to_copy):
            for departure in self._departures:
                if departure.status in HOMELESS and not departure.is_back:
                    rule(departure)
        return self._result

    def _borrower(self, departure: Departure) -> Candidate | None:
        row = self._by_uri.get(departure.uri)
        return row if row and row.content_hash == departure.successor else None

    def _is_back(self, departure: Departure) -> bool:
        row = self._by_uri.get(departure.uri)
        if not row or row.content_hash != departure.content_hash:
            return False
        departure.is_back = True
        # Work that has lived on in another row may have changed there, and so counts only if nothing newer comes.
        if departure.status in HOMELESS or row not in self._claimed:
            self._result.gains.append((row, departure))
            self._claimed.add(row)
        return True

    def _follow_bytes(self, departure: Departure) -> None:
        if departure.status is Status.GIVEN:
            return
        rows = [row for row in self._unclaimed(departure) if row.arrived >= departure.since]
        if rows:
            self._give(departure, rows)

    def _lend_to_name(self, departure: Departure) -> None:
        row = self._by_uri.get(departure.uri)
        if not row or row in self._claimed or row.arrived < departure.since:
            return
        if max(row.arrived, departure.time) < self._last_run:
            return  # an earlier run has decided against it
        if row.content_hash in self._departed_bytes:
            return  # it is another picture, which has moved here
        copies = self._by_content[row.content_hash][-MOST_COMPARED:]
        if any(copy is not row and copy.has_work and copy.arrived < departure.since for copy in copies):
            return  # it is a copy of another picture, and no edit of this one
        self._result.gains.append((row, departure))
        self._claimed.add(row)
        departure.status = Status.LENT
        departure.successor = row.content_hash

    def _give_to_copy(self, departure: Departure) -> None:
        if rows := self._unclaimed(departure) or self._by_content[departure.content_hash][:MOST_COMPARED]:
            self._give(departure, rows)

    def _unclaimed(self, departure: Departure) -> list[Candidate]:
        rows = self._by_content[departure.content_hash]
        if len(rows) > MOST_COMPARED:
            rows[: 2 * MOST_COMPARED] = [row for row in rows[: 2 * MOST_COMPARED] if row not in self._claimed]
        return [row for row in rows[:MOST_COMPARED] if row not in self._claimed]

    def _give(self, departure: Departure, rows: list[Candidate]) -> None:
        heir = max(rows, key=lambda row: (likeness(departure.uri, row.uri), not row.has_work))
        self._result.gains.append((heir, departure))
        self._claimed.add(heir)
        departure.status = Status.GIVEN
