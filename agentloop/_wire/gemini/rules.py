"""What Gemini's API and its models accept. docs/providers.md names the source of each rule."""

from ..schemas import COMBINATORS, SchemaRules

TOOL_SCHEMAS = SchemaRules(refused_at_root=COMBINATORS | {"$ref"}, needs_items=True)

# An effort as a budget of tokens before Gemini 3, and as a level since. Others get the most.
BUDGETS = {"none": 0, "minimal": 512, "low": 1024, "medium": 8192}
LEVELS = {"none": "MINIMAL", "minimal": "MINIMAL", "low": "LOW", "medium": "MEDIUM"}
