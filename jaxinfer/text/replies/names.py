"""vLLM's names for the parsers. It imports nothing, so that flags are checked quickly."""

TOOL_CALL_PARSERS = ("granite4", "hermes", "llama3_json", "mistral", "qwen3_coder", "qwen3_xml")
# With the markers that open and close thoughts.
REASONING_PARSERS = {
    "deepseek_r1": ("<think>", "</think>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "qwen3": ("<think>", "</think>"),
}
