"""The Vercel AI SDK's UI message stream, for `useChat`, over the AG-UI app's turns and rules."""

from .app import ChatApp

__all__ = ["ChatApp"]
