import pytest

from gptclf.data.conversation import Conversation
from gptclf.data.general import Exchange, read_general
from gptclf.errors import InputError
from tests.support import Listener

CHAT = '{"role": "user", "content": "Add\\n1, 2"}, {"role": "assistant", "content": "3"}'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"prompt": "Add\\n1, 2", "reply": "3", "source": "ours"}'),
        ("a.jsonl", '{"instruction": "Add", "input": "1, 2", "output": "3"}'),
        ("a.jsonl", '{"prompt": "Add\\n1, 2", "completion": 3}'),
        ("a.jsonl", f'{{"messages": [{CHAT}]}}'),
        ("a.json", '[{"prompt": "Add\\n1, 2", "reply": "3"}]'),
        ("a.csv", 'Sums,\n\nprompt,reply\n"Add\n1, 2",3\n'),
        ("a.csv", '\ufeffQuestion;Answer\r\n"Add\n1, 2";3\r\n'),
    ],
)
def test_the_usual_layouts_read_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    rows = read_general(tmp_path / name, None, [], Listener())
    assert rows == [Exchange(prompt="Add\n1, 2", reply="3")]


def test_cases_of_the_suite_are_set_aside_and_counted(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,reply\nWHO  is it?,me\nWhy?,so\n")
    listener = Listener()
    rows = read_general(tmp_path / "a.csv", None, [Conversation(prompt="Who is it?")], listener)
    assert ([row.prompt for row in rows], "set aside 1 " in listener.said) == (["Why?"], True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,reply\na,b\nc,\n", "line 3: a row needs a prompt and a reply"),
        ("a.csv", "prompt,reply\na,b,c\n", "line 2: 3 cells"),
        ("a.csv", "prompt,reply\n", "has no row"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "Hi"}]}', "line 1: `messages` must"),
        ("a.jsonl", '{"prompt": "\\ud800", "reply": "a"}', "line 1: prompt"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_general(tmp_path / name, None, [], Listener())
