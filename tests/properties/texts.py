"""Inputs that are nearly right. Wholly random text would seldom get past a parser's first check."""

from contextlib import suppress

from hypothesis import strategies as st

ODD = ("", " ", "\n", "\0", "\ud83d", "٣", "²", "9" * 30, "9" * 5000, "-", "nan", "1e999")
TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


def made_of(*words, most=8):
    pieces = st.sampled_from(words)
    return st.lists(pieces | pieces | st.sampled_from(ODD) | TEXT, max_size=most).map("".join)


@st.composite
def damaged(draw, *samples):
    """One of the samples, with a few parts replaced."""
    text = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 2))):
        start = draw(st.integers(0, min(len(text), 200)))
        new = draw(st.sampled_from(ODD) | st.text("0123456789", max_size=4) | TEXT)
        text = text[:start] + new + text[start + draw(st.integers(0, 4)) :]
    return text


def value_or(error, parse, *arguments, **options):
    """Any other exception fails the test. None stands for the refusal."""
    with suppress(error):
        return parse(*arguments, **options)
    return None
