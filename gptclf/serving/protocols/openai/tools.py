"""How each family of models writes a tool call: to force one, and to find one in a reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from gptclf.inference.detokenizer import without_beginning_of
from gptclf.inference.grammar import json_rule, literal, marker
from gptclf.model.tokenizer import Tokenizer
from gptclf.serving.protocols.openai.requests import ChatRequest, Function, JsonObject
from gptclf.serving.protocols.openai.responses import AssistantToolCall, FunctionCall

MAX_CALLS = 16  # in one reply
ID_LENGTH = 9  # Mistral's templates refuse an id of any other length

_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*(?=\{)')
_SIMPLE_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
_ANY_TEXT = r"(.|\n)*"


@dataclass(frozen=True)
class CallFormat:
    """A call is a JSON object with a name and arguments. With no opener, it starts the reply."""

    opener: str = ""
    closer: str = ""
    arguments: str = "arguments"  # their key
    in_array: bool = False  # whether all of a reply's calls are in one

    def written(self, name: str, arguments: JsonObject) -> str:
        call = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return "\n".join(filter(None, [self.opener, call, self.closer]))


PLAIN = CallFormat()  # for a base whose own format is not known
HERMES = CallFormat("<tool_call>", "</tool_call>")  # which Qwen and SmolLM3 use too
LLAMA = CallFormat(arguments="parameters")
MISTRAL = CallFormat("[TOOL_CALLS]", in_array=True)


def template_of(tokenizer: Tokenizer) -> str:
    return tokenizer.tool_template or tokenizer.chat_template or ""


def call_format(tokenizer: Tokenizer) -> CallFormat | None:
    """Recognize the base's format by its template. Variants that are not JSON are not known."""
    template = template_of(tokenizer)
    if not tokenizer.renders_tools:
        return None
    if HERMES.opener in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if MISTRAL.opener in template and "[ARGS]" not in template:
        return MISTRAL
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return LLAMA
    return None


@dataclass(frozen=True)
class Toolbox:
    """The functions that one reply may call."""

    tokenizer: Tokenizer
    format: CallFormat
    functions: Sequence[Function]
    forced: bool
    most: int  # calls

    @classmethod
    def of(cls, tokenizer: Tokenizer, body: ChatRequest) -> Toolbox | None:
        """A base whose format is not known calls a function only when it is forced to."""
        functions = body.callable_functions()
        known = call_format(tokenizer) if functions else None
        if not (known or body.forces_call):
            return None
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        most = MAX_CALLS if several else 1
        return cls(tokenizer, known or PLAIN, functions, body.forces_call, most)

    @property
    def special_tokens(self) -> list[int]:
        """The format's markers that are special tokens, which otherwise have no text."""
        special = self.tokenizer.special
        return [special[one] for one in (self.format.opener, self.format.closer) if one in special]

    def grammar(self, *, or_text: bool) -> str:
        """Write the grammar of a reply that makes calls. With `or_text`, it need not make any."""
        opener = self.format.opener
        rules = [f"calls: {self._marker(opener)} after_opener", *self._call_rules()]
        if not or_text:
            rules += ['start: " "? calls']
        elif not opener:
            rules += ['start: (TEXT | " "? calls)?', rf"TEXT: /\s*([^{{\s]{_ANY_TEXT})?/"]
        elif opener in self.tokenizer.special:
            without_opener = f"/{_ANY_TEXT}/ & ~/{_ANY_TEXT}{re.escape(opener)}{_ANY_TEXT}/"
            rules += ["start: TEXT calls?", f"TEXT: {without_opener}"]
        else:
            rules += ["start: TEXT | opened after_opener", f"TEXT: /{_ANY_TEXT}/"]
            rules += [f"opened[lazy]: TEXT {literal(opener)}"]
        return "\n".join(rules)

    def _call_rules(self) -> list[str]:
        def repeated(item: str) -> str:
            return f"({item}){{0,{self.most - 1}}}" if self.most > 1 else ""

        if self.format.in_array:
            rest = '" "? "[" call ' + repeated('", " call') + ' "]"'
        elif self.format.opener:
            closed = rf'"\n" call "\n" {self._marker(self.format.closer)}'
            rest = closed + " " + repeated(rf'"\n" {self._marker(self.format.opener)} {closed}')
        else:
            rest = "call"
        calls, rules = [], [f"after_opener: {rest}"]
        for at, function in enumerate(self.functions):
            start = f'{{"name": "{function.name}", "{self.format.arguments}": '
            calls.append(f'{literal(start)} arguments_{at} "}}"')
            enforced = _closed(function.parameters) if self.forced or function.strict else {}
            rules.append(f"arguments_{at}: {json_rule({**enforced, 'type': 'object'})}")
        return [*rules, f"call: {' | '.join(calls)}"]

    def _marker(self, spelling: str) -> str:
        return marker(self.tokenizer, spelling) if spelling else ""

    def certain_content(self, text: str) -> str:
        """Return as much of an unfinished reply as cannot turn out to belong to a call."""
        if self.format.opener:
            before = text.partition(self.format.opener)[0]
            return without_beginning_of([self.format.opener], before).rstrip()
        return "" if text.lstrip()[:1] in ("", "{") else text

    def split(self, text: str) -> tuple[str, list[AssistantToolCall]]:
        """Split a whole reply into its content and its calls. A malformed call stays content."""
        opener, calls = self.format.opener, []
        if opener not in text or not (opener or text.lstrip().startswith("{")):
            return text, []
        markers = [re.escape(one) for one in (opener, self.format.closer) if one]
        between = re.compile("|".join([*markers, r"[\[\],;\s]"]))
        start = at = text.index(opener)
        while True:
            if gap := between.match(text, at):
                at = gap.end()
            elif found := self._call_at(text, at):
                call, at = found
                calls.append(call)
            else:
                break
        return (text[:start].rstrip() + text[at:], calls[: self.most]) if calls else (text, [])

    def _call_at(self, text: str, start: int) -> tuple[AssistantToolCall, int] | None:
        """Return the call that starts here, and its end. The arguments keep their spelling."""
        decode, arguments = json.JSONDecoder().raw_decode, "{}"
        try:
            call, end = decode(text, start)
        except ValueError, RecursionError:
            return None
        names = [function.name for function in self.functions]
        if not isinstance(call, dict) or call.get("name") not in names:
            return None
        if key := _ARGUMENTS.search(text, start, end):
            arguments = text[key.end() : decode(text, key.end())[1]]
        elif call.keys() - {"name"}:
            return None
        function = FunctionCall(name=call["name"], arguments=arguments)
        return AssistantToolCall(id=uuid4().hex[:ID_LENGTH], function=function), end


def _closed(parameters: JsonObject | None) -> JsonObject:
    """A model would invent parameters, so allow only those listed unless the schema says more."""
    schema = {"properties": {}} if parameters is None else parameters
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return schema
    if schema.keys() <= _SIMPLE_KEYWORDS and listed.keys() >= set(map(str, required)):
        return schema | {"additionalProperties": False}
    return schema
