"""A tool's description, and its parameters', from a Google, NumPy or Sphinx docstring."""

import inspect
import re

_PARAMETER_SECTION = re.compile(
    r"^\s*(?:(?:Args|Arguments|Parameters|Params):\s*$|Parameters\s*\n\s*-{3,}|:(?:param|arg)\b)",
    re.MULTILINE,
)


def read_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text for the model, and each parameter's description."""
    text = inspect.cleandoc(docstring or "").strip()
    if not (section := _PARAMETER_SECTION.search(text)):
        return text, {}
    import docstring_parser  # slow, and many tools do not need it

    heading = section.group().strip()
    styles = docstring_parser.DocstringStyle
    style = styles.REST if heading[0] == ":" else styles.GOOGLE
    try:
        # The parser takes the first line for a summary, and strips the indent of the rest.
        parsed = docstring_parser.parse(
            "Summary.\n\n" + text[section.start() :], styles.NUMPYDOC if "-" in heading else style
        )
    except docstring_parser.ParseError:
        return text, {}
    if not parsed.params:
        return text, {}
    parameters = {
        name.strip(" *"): " ".join((parameter.description or "").split())
        for parameter in parsed.params
        for name in parameter.arg_name.split(",")
    }
    # The parser drops prose and sections that it does not know, so cut only the parameters.
    before, after = text[: section.start()], _after_parameters(text[section.start() :].strip())
    return f"{before.strip()}\n\n{after}".strip(), parameters


def _after_parameters(section: str) -> str:
    if section.startswith(":"):
        return re.sub(r"(?m)^:(?:param|arg|type)\b.*\n?(?:[ \t]+.*\n?)*", "", section).strip()
    is_numpy = not section.partition("\n")[0].rstrip().endswith(":")
    following = re.search(r"\n(?=\w.*\n-{3,})" if is_numpy else r"\n(?=\S)", section)
    return section[following.end() :] if following else ""
