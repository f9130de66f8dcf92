"""The ways in which models write reasoning, text and tool calls.

An `OutputFormat` knows one of them three times over: how to write a call, the grammar that holds a
model to it, and how to parse it as it arrives. Nothing here loads native code, since `serve` runs
the parsers.
"""
