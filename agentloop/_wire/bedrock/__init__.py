"""Amazon Bedrock's ConverseStream format."""

from .decode import BedrockDecoder
from .encode import encode
from .rules import maker_of, rules_for

__all__ = ["BedrockDecoder", "encode", "maker_of", "rules_for"]
