"""Fill rows with whole documents."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence

from jobsdk.job import Job


def documents_per_row(job: Job) -> int | None:
    """None if they are packed."""
    return 2 if job.task == "dpo" else 1 if job.classifies or job.packing is False else None


def pack(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices into `lengths`, row by row: longest first, each into the fullest row with room."""
    rows: list[list[int]] = []
    rows_with_room: defaultdict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of rows_with_room that have a row, in order
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        place = bisect_left(rooms, lengths[index])
        if place == len(rooms):
            row, room = list[int](), capacity
            rows.append(row)
        else:
            room = rooms[place]
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                del rooms[place]
        row.append(index)
        room -= lengths[index]
        if not rows_with_room[room]:
            insort(rooms, room)
        rows_with_room[room].append(row)
    return rows
