"""A lane: a snapshot, plus which of its members a job may still use.

Jobs in one lane are alike to the claim, so a blocked lane is skipped as a whole. It is stored
as text such as `12:nt-`: the snapshot's id, then one mark for each member.
"""

from dataclasses import dataclass
from typing import Self

NEW = "n"
TRIED = "t"
UNUSABLE = "-"
# Only in the lane that a line is offered as, for as long as a budget is short.
OVER_BUDGET = "$"


@dataclass(frozen=True, slots=True)
class Lane:
    snapshot_id: int
    marks: str

    @classmethod
    def parse(cls, text: str) -> Self:
        snapshot_id, marks = text.split(":")
        return cls(int(snapshot_id), marks)

    def __str__(self) -> str:
        return f"{self.snapshot_id}:{self.marks}"

    @property
    def usable(self) -> list[int]:
        return [index for index, mark in enumerate(self.marks) if mark in (NEW, TRIED)]

    def was_tried(self, member: int) -> bool:
        return self.marks[member] == TRIED

    def marked(self, member: int, mark: str) -> "Lane":
        return Lane(self.snapshot_id, self.marks[:member] + mark + self.marks[member + 1 :])

    def with_all_new(self) -> "Lane":
        return Lane(self.snapshot_id, self.marks.replace(TRIED, NEW))
