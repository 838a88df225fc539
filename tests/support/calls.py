"""Small chat templates that write tool calls as the real ones do, and tools to call."""


def template(call, between="\n", before="", after=""):
    return (
        "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
        "{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
        "{% for m in messages %}{{ m.role }}: "
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}{{ '" + between + "' }}{% endif %}{% endfor %}" + after + "{% endif %}"
        "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% if enable_thinking is defined %}"
        "{{ '<think>\n' if enable_thinking else '<think></think>\n' }}{% endif %}{% endif %}"
    )  # fmt: skip


_JSON = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }}}'
_PYTHON = (
    "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}{{ ', ' * (not loop.last) }}"
)
_PYTHON += "{% endfor %})"
_GEMMA_VALUE = (
    """{% macro put(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ ',' * (not loop.last) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ put(x) }}{{ ',' * (not loop.last) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
TEMPLATES = {
    "Gemma4": _GEMMA_VALUE + template("<|tool_call>call:{{ f.name }}{{ put(f.arguments) }}<tool_call|>", ""),
    "Olmo3": template(_PYTHON, "\n", "<function_calls>", "</function_calls>"),
    "Pythonic": template(_PYTHON, ", ", "[", "]"),
    "Phi4Mini": template(_JSON.replace("KEY", "arguments"), ", ", "<|tool_call|>[", "]<|/tool_call|>"),
    "Functools": template(_JSON.replace("KEY", "arguments"), ", ", "functools[", "]"),
    "Hermes": template("<tool_call>\n" + _JSON.replace("KEY", "arguments") + "\n</tool_call>"),
    "Llama3": template(_JSON.replace("KEY", "parameters")),
    "Mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", ""),
    "MistralList": template(_JSON.replace("KEY", "arguments"), ", ", "[TOOL_CALLS][", "]"),
    "QwenXml": template(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n"
        "{% endfor %}</function>\n</tool_call>"
    ),
}


def tool(name, strict=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "parameters": schema | {"additionalProperties": False}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


# Their calls are short, even a random model's.
PAINT = tool("paint", colour={"enum": ["red", "blue"]}, wet={"type": "boolean"})
COUNT = tool("count", to={"type": "integer", "minimum": 1, "maximum": 9})
