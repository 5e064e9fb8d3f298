"""Ask a question about the files in the current folder.

python examples/ask_about_files.py openai-chat:MODEL "Which file is the largest?"
"""

import sys
from pathlib import Path

import trio

from agentloop import Agent, AgentloopError, ToolContext
from agentloop.models import Model


def list_files(ctx: ToolContext[Path]) -> dict[str, int]:
    """List the folder's files, with their sizes in bytes."""
    return {path.name: path.stat().st_size for path in sorted(ctx.deps.iterdir()) if path.is_file()}


async def ask(model: Model | str, question: str, folder: Path) -> str:
    agent = Agent(model, tools=[list_files], deps_type=Path, instructions="Answer in a sentence.")
    return (await agent.run(question, deps=folder)).output


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        answer = trio.run(ask, sys.argv[1], sys.argv[2], Path.cwd())
    except AgentloopError as error:
        sys.exit(str(error))
    print("".join(char for char in answer if char.isprintable() or char == "\n"))
