"""Small chat templates, each with habits that published ones have."""

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|im_end|>"
# It lists fields, their own fields and their string values, and knows no $ref, anyOf or items.
_OUTLINED_TOOLS = (
    "{% macro fields(s) %}{% for name, f in (s.properties or {}).items() if name != 'type' %}"
    "{{ name }} ({{ f.description }}): {{ f.enum | join('|') if f.type == 'string' else f.type }} {{ fields(f) }};"
    "{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name + ' // ' + t.function.description }} "
    "{{ fields(t.function.parameters) }}{% endfor %}"
)


def _each(body, before=_TOOLS, messages="messages"):
    return f"{before}{{% for m in {messages} %}}{body}{{% endfor %}}{_PROMPT}"


def _refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Not here.') }}}}{{% endif %}}"


TEMPLATES = {
    "takes anything": _each(_TURN),
    "knows no tools": _each("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>", before=""),
    "reads only parts": _each(
        "{{ m.role }}: {% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}<|im_end|>", before=""
    ),
    "alternates, with no system": _each(
        _refuse("m.role != loop.cycle('user', 'assistant')") + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>",
        before="",
    ),
    "alternates, and skips a system message in a reply's place": _each(
        _refuse("(m.role == 'user') != (loop.index is odd)") + "{{ m.content if m.role != 'system' }}<|im_end|>",
        before="{% set skip = (messages[0].role == 'system') | int %}{{ messages[0].content if skip }}",
        messages="messages[skip:]",
    ),
    "has one system message, and lists arguments": _each(
        _refuse("m.role == 'system' and not loop.first")
        + "<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}<function={{ c.function.name }}>"
        "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}{% endfor %}{% endfor %}<|im_end|>",
        before=_refuse("'user' not in messages | map(attribute='role')") + _TOOLS,
    ),
    "shows the last system message, and only after a question": _each(
        "{% if m.role != 'system' %}" + _TURN + "{% endif %}",
        before=_TOOLS + "{% if messages[-1].role == 'user' %}"
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}{% endif %}",
    ),
    "shows one call, and names results after the latest": _each(
        "{% if m.role in ('system', 'developer') %}{{ m.content if loop.first }}"
        "{% elif m.tool_calls %}{% set ns.name = m.tool_calls[0].function.name %}"
        "{% if not messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
        "<think>{{ m.content }}</think>{% endif %}[to {{ ns.name }}]{{ m.tool_calls[0].function.arguments | tojson }}"
        "{% elif m.role == 'tool' %}" + _refuse("not ns.name") + "[from {{ ns.name }}]{{ m.content }}"
        "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}<|im_end|>",
        before=_OUTLINED_TOOLS + "{% set ns = namespace(name='') %}",
    ),
    "alternates around calls, with ids of nine characters": _each(
        "{% if m.tool_calls %}{% for c in m.tool_calls %}"
        + _refuse("c.id | length != 9")
        + "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        "{% elif m.role == 'tool' %}"
        + _refuse("m.tool_call_id | length != 9")
        + "[RESULT]{{ m.tool_call_id }}{{ m.content }}"
        "{% elif m.role == 'system' and loop.first %}{{ m.content }}"
        "{% else %}"
        + _refuse("m.role != sides.next() or not m.content")
        + "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content }}{% endif %}",
        before=_TOOLS + "{% set sides = cycler('user', 'assistant') %}",
    ).removesuffix(_PROMPT),
    "names calls by their ids": _each(
        "<|im_start|>{{ m.name or m.role }}\n{{ m.tool_call_id }} {{ m.content }}{% for c in m.tool_calls %}"
        "<|tool_calls_section_begin|>{{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
    ),
    "names results from a queue": _each(
        "{% set ns.names = ns.names + m.tool_calls | map(attribute='function.name') | list %}"
        "{% if m.role == 'tool' %}{{ ns.names | first }}{% set ns.names = ns.names[1:] %}{% endif %}" + _TURN,
        before=_TOOLS + "{% set ns = namespace(names=[]) %}",
    ),
    "looks ahead for results": _each(
        "{% if m.role != 'tool' %}" + _TURN + "{% for r in messages[loop.index:] if m.tool_calls %}"
        "{% if r.role != 'tool' %}{% break %}{% endif %}"
        "{% for c in m.tool_calls if c.id == r.tool_call_id %}{{ c.function.name }}{% endfor %}: {{ r.content }}"
        "{% endfor %}{% endif %}",
        before=_OUTLINED_TOOLS,
    ),
    "needs names on results, and takes the first message for the user's": _each(
        _refuse("m.tool_calls | length > 1") + "{{ 'from ' + m.name if m.role == 'tool' }}" + _TURN,
        before=_TOOLS + "{{ messages[0].content }}",
        messages="messages[1:]",
    ),
    "opens reasoning, and cuts it from replies": _each(
        _TURN.replace("m.content", "m.content.split('</think>')[-1] if m.role == 'assistant' else m.content")
    ).replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
    "keeps calls and results in one turn, which text ends": _each(
        "{% set goes_on = loop.previtem and loop.previtem.role in ('assistant', 'tool') %}"
        "{% set ns.calling = ns.calling if m.role == 'tool' else m.tool_calls %}"
        "{% if m.role == 'tool' %}{{ '<result>' + m.content if ns.calling }}{{ ns.text }}{% set ns.text = '' %}"
        "{% elif m.role == 'assistant' %}{{ '<|im_start|>assistant\n' if not goes_on }}{{ ns.text }}"
        + _CALLS
        + "{% set ns.text = m.content + '<|im_end|>' if m.content or not m.tool_calls else '' %}"
        "{% if not loop.nextitem or loop.nextitem.role != 'tool' %}{{ ns.text }}{% set ns.text = '' %}{% endif %}"
        "{% else %}" + _TURN + "{% endif %}",
        before=_TOOLS + "{% set ns = namespace(text='', calling=false) %}",
    ).replace(
        "if add_generation_prompt", "if add_generation_prompt and messages[-1].role not in ('assistant', 'tool')"
    ),
}
