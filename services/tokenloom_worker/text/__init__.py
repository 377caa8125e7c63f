"""Text to tokens and back: chat templates, stop strings, tool calls and grammars."""
