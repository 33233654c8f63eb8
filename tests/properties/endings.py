"""The ways in which an attempt can end."""

from typing import get_args

from hypothesis import strategies as st

from orchestrator.domain.failure import Code, Failure


def failures(*codes, **more):
    """A failing history shows only the message of each."""
    return st.sampled_from([Failure(code, f"{code} {more}", **more) for code in codes])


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
