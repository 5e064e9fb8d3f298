"""The support desk, with its scripted model."""

import io
import subprocess
import sys

import pytest
import support_desk


@pytest.fixture
def desk(monkeypatch, capsys):
    def desk(typed, *flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        monkeypatch.setattr(sys, "argv", ["support_desk.py", *flags])
        assert support_desk.main() == 0
        return capsys.readouterr().out

    return desk


def test_a_conversation_crosses_the_desk():
    """As a program with no key: handoffs, a found tool, and an approval inside a sub-agent."""
    typed = "Where is my parcel?\nI want a refund\ny\n"
    out = subprocess.check_output([sys.executable, support_desk.__file__], input=typed, text=True)
    assert [line.partition(", $")[0] for line in out.splitlines() if line] == [
        "How can we help?",
        "[now with shipping]",
        "Order 1042 is in Lisbon, and arrives on Friday.",
        "[completed",
        "[now with triage]",
        "[now with billing]",
        "[paused",
        "Approve refund {'order': 1042, 'euros': 49.9}? [y/N]",
        "Refunded 49.90 EUR for order 1042.",
        "[completed",
    ]


@pytest.mark.parametrize("answer", ["n\n", ""])
def test_only_a_yes_pays(desk, answer):
    """A no, or the end of the input, denies the refund."""
    out = desk(f"refund\n{answer}")
    assert "That did not go through." in out
    assert "Refunded" not in out


def test_the_guard_covers_the_specialists(desk):
    """A card number is refused after a handoff too, and the conversation goes on without it."""
    out = desk("parcel\nrefund to 4242 4242 4242 4242\nparcel\n")
    assert out.count("never send a card number") == 1
    assert out.count("[now with") == 1
    assert out.count("arrives on Friday") == 2


def test_the_budget_ends_a_turn(desk):
    """The first model call spends it, so the specialist never answers."""
    out = desk("parcel\n", "--max-cost", "0.00001")
    assert "max_cost" in out
    assert "Lisbon" not in out
