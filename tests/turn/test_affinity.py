from support.turns import build_request
from surecall.core.request import AssistantMessage, UserMessage
from surecall.turn.preprocessor import _compute_affinity


def test_affinity_is_stable_and_distinct_after_a_shared_greeting():
    def get_affinity(question, *later_messages):
        return _compute_affinity(
            build_request(AssistantMessage(("Hello.",)), UserMessage((question,)), *later_messages)
        )

    assert (
        get_affinity("A")
        == get_affinity("A", AssistantMessage(("Yes.",)), UserMessage(("B",)))
        != get_affinity("B")
    )
