"""A password in a URL is a credential too."""

from agentloop.toolkit import run_command


async def test_a_url_with_a_password_is_not_passed_on(monkeypatch):
    """A model's base URL may hold its only credential."""
    hidden = {
        "OPENAI_BASE_URL": "https://me:zebra@localhost/v1",
        "CACHE": "redis://:zebra@localhost",
    }
    kept = {"PAGE": "http://localhost:80/@me", "ftp_proxy": "http://me:pw@localhost:1"}
    for name, value in (hidden | kept).items():
        monkeypatch.setenv(name, value)
    done = await run_command(["sh", "-c", 'echo "$OPENAI_BASE_URL$CACHE$PAGE $ftp_proxy"'])
    assert done.stdout.strip() == " ".join(kept.values())
