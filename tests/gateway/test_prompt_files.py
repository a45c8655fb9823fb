import json

import pytest

from saltgate.billing.core.errors import InvalidInputError
from saltgate.gateway.cli.prompt_files import read_prompts

FIRST, SECOND = "Hello, what is a café?", "Name three rivers; be brief."
USER, ASSISTANT = {"role": "user", "content": FIRST}, {"role": "assistant", "content": "A place."}


def lines(*records):
    return "\n".join(map(json.dumps, records))


@pytest.fixture
def read(tmp_path):
    def read(name, content, column=None):
        (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with path.open("rb") as file:
            return read_prompts(file, column)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", f"\n{FIRST}\r\n\r\n  {SECOND}"),
        ("a.txt", f"Prompts\r{FIRST}\r{SECOND}\r".encode("utf-16")),
        ("a.txt", f"id\tquestion\n1\t{FIRST}\n2\t{SECOND}"),
        ("a.txt", lines({"text": FIRST}, SECOND)),
        ("a.csv", f'id,Prompt,text\n1,"{FIRST}",x\n,,\n2,{SECOND},y\n'.encode("cp1252")),
        ("a.csv", f'sep=;\nOur prompts for May;\n\nid;question\n1;{FIRST}\nid;question\n2;"{SECOND}"'),
        ("a.csv", f"prompt\n{FIRST}\n{SECOND}".encode("utf-8-sig")),
        ("a.csv", f'"{FIRST}"\n{SECOND}'),
        ("a.tsv", f"Our prompts\n1\t{FIRST}\tfood\n2\t{SECOND}\tmaps"),
        ("a.csv", f'conversation,turn,prompt\n7,1,"{FIRST}"\n7,2,{SECOND}'),
        ("a.jsonl", lines({"turn": 1, "prompt": FIRST}, {"chat": "a7", "question": SECOND})),
        ("a.jsonl", lines({"prompt": "x", "messages": [USER]}, {"messages": [], "prompt": SECOND})),
        ("a.jsonl", lines({"prompt": FIRST, "text": "x"}, {"prompt": ""}, {"turns": [SECOND, "More."]})),
        ("a.jsonl", lines({"body": {"messages": [USER, ASSISTANT]}}, {"instruction": SECOND, "input": ""})),
        ("a.jsonl", lines([USER], {"conversations": [{"from": "human", "value": SECOND}]})),
        ("a.json", json.dumps({"data": [{"question": FIRST}, {"question": SECOND}]}, indent=2)),
        ("a.json", json.dumps([FIRST, [{"role": "user", "content": [{"type": "text", "text": SECOND}]}]])),
    ],
)
def test_prompts_are_read_as_people_save_them(read, name, content):
    assert read(name, content) == [[USER], [{"role": "user", "content": SECOND}]]


def test_a_conversation_is_kept_up_to_the_users_last_turn(read):
    record = {"system": "Be brief.", "messages": [USER, ASSISTANT, USER, ASSISTANT]}

    assert read("a.jsonl", lines(record)) == [
        [{"role": "system", "content": "Be brief."}, USER, ASSISTANT, USER]
    ]


def test_a_short_row_is_not_taken_for_a_header(read):
    rows = f"1\tquestion\t{FIRST}\n2\tchat\tHi there\n3\tquestion\t{SECOND}"

    assert [one["content"] for [one] in read("a.tsv", rows)] == [FIRST, "Hi there", SECOND]


def test_an_instruction_is_followed_by_its_input(read):
    [[message]] = read("a.csv", 'instruction,input,output\nTranslate this.,"Good\nday",Bonjour')

    assert message["content"] == "Translate this.\n\nGood\nday"


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("a.csv", f"Frage;Antwort\n{FIRST};It is a place.", "frage"),
        ("a.csv", f"It is a place.;{FIRST}", "2"),
        ("a.jsonl", lines({"q": FIRST, "prompt": SECOND}), "q"),
    ],
)
def test_a_column_can_be_chosen(read, name, content, column):
    assert read(name, content, column) == [[USER]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "has no prompts"),
        ("a.csv", "id,prompt\n", "has no prompts"),
        ("a.csv", b"PK\x03\x04", "workbook"),
        ("a.csv", f"{FIRST};It is a place.", "2 columns, and no header"),
        ("a.csv", "question,instruction\na,b", "Both 'question' and 'instruction'"),
        ("a.csv", f"id,prompt\n1,{FIRST}", "Row 2 has more than 2 cells"),
        ("a.csv", 'id,prompt\n1,"Hello\n2,Bye', "Row 2 opens a quote"),
        ("a.jsonl", '"Hello"\n\n{"prompt": "Bye', "Line 3 is not JSON"),
        ("a.jsonl", lines({"q": "a", "id": 1}), "Line 1: There is no key 'prompt' among q, id"),
        ("a.jsonl", lines({"id": 1, "prompt": 7}), "7 is neither text"),
        ("a.jsonl", lines({"messages": [ASSISTANT]}), "does not open with text from the user"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(InvalidInputError, match=f"{name}: .*{cause}"):
        read(name, content)
