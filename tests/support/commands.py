import json


def answer(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
