from hypothesis import given
from hypothesis import strategies as st

from kvfold.chat.events import Added, Assembler, Closed, Opened, Piece

TEXTS = st.text("ab", max_size=2)
SAID = st.builds(lambda kind, text: [Piece(kind, text)], st.sampled_from(["content", "reasoning"]), TEXTS)
CALL = st.builds(
    lambda parts, whole: [
        Piece("call", "f"),
        *(Piece("arguments", part) for part in parts),
        *[Piece("called", "")] * whole,
    ],
    st.lists(TEXTS, max_size=2),
    st.booleans(),
)


@given(st.lists(SAID | CALL, max_size=6), st.sampled_from(["stop", "length"]))
def test_each_item_is_opened_added_to_and_closed_before_the_next(runs, reason):
    assembler, pieces = Assembler(), [piece for run in runs for piece in run]
    *events, finished = *(event for piece in pieces for event in assembler.add([piece])), *assembler.finish(reason)
    for item in assembler.items:
        own = [event for event in events if event.item.id == item.id]
        assert events[: len(own)] == own
        assert [*map(type, own)] == [Opened, *[Added] * (len(own) - 2), Closed]
        assert "".join(event.text for event in own[1:-1]) == item.text
        events = events[len(own) :]
    assert not events
    assert "".join(item.text for item in assembler.items) == "".join(
        each.text for each in pieces if each.kind != "call"
    )
    assert finished.reason == ("tool_calls" if reason == "stop" and Piece("called", "") in pieces else reason)
