import json


def answer(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def said(result, exit_code=0):
    assert result.exit_code == exit_code, result.output
    return result.output
