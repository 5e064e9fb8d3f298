"""Amazon Bedrock's ConverseStream format."""

from .decode import BedrockDecoder
from .encode import encode, maker_of, rules_for

__all__ = ["BedrockDecoder", "encode", "maker_of", "rules_for"]
