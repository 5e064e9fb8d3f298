"""Imported before anything else: turns the peers' telemetry off and starts the clock of `cold`."""

import os
import time

os.environ.update(
    AGNO_TELEMETRY="false",
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="1",
    LANGCHAIN_TRACING_V2="false",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
STARTED = time.process_time()
