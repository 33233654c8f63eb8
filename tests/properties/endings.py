"""The ways in which an attempt can end."""

from typing import get_args

from hypothesis import strategies as st

from orchestrator.domain.failure import Code, Failure


class Ending(Failure):
    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows it in a failing history."""
        more = "".join(f", {name}={getattr(self, name)}" for name in ("lost", "wait", "isolated"))
        printer.text(f"Ending({self.code!r}, ''{more})")


def failures(*codes, **more):
    return st.sampled_from([Ending(code, "by hand", **more) for code in codes])


SUCCESS = st.none()
ENDINGS = st.one_of(
    SUCCESS,
    failures(*get_args(Code)),
    failures("timeout", "unavailable", "rate_limited", "worker_lost", "internal", lost=True),
    failures("worker_lost", "rate_limited"),
    st.one_of(
        failures("unavailable", isolated=True),
        failures("rate_limited", wait=3),
        failures("rate_limited", wait=9999),
    ),
)
