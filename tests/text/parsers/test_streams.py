"""Wherever a text splits, what comes out is the same."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tsllm.text.parsers.markers import MarkedSpan, MarkerScanner


@settings(max_examples=500)
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_ends_at_the_first_stop_string_or_is_all_released(pieces, stops):
    text = "".join(pieces)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    expected = text if end is None else text[: end - max(len(stop) for stop in stops if text[:end].endswith(stop))]
    scanner, shown = MarkerScanner(stops), ""
    for piece in pieces:
        clear, marker, _ = scanner.push(piece)
        shown += clear
        if marker:
            break
    assert shown + scanner.flush() == expected


def test_only_what_may_be_a_stop_string_is_held():
    assert MarkerScanner(["END"]).push("An E is not EN") == ("An E is not ", None, "")


def test_a_span_takes_the_blank_space_after_it():
    span = MarkedSpan("<t>", "</t>", is_open=False)
    pieces = ["<", "t>", "a", "</t", ">\n", "\n", "b", "\n", "<t>"]
    assert [piece for piece in pieces if span.holds(piece)] == pieces[1:6]
