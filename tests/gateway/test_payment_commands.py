from tests.support.commands import answer, said


def test_the_commands_tell_a_repeat_from_a_new_entry_and_reverse_mistakes(run):
    answer(run("tenants create Acme"))
    first, again = (run("tenants credit Acme 1425 --reference wire") for _ in range(2))
    assert (first.stderr, answer(again)) == ("", answer(first))
    assert "already used for a credit of 1,425.00 USD" in again.stderr
    gift = answer(run("tenants promote Acme 5 --reference welcome --expires-at 2999-01-01"))
    for mistake in (answer(first), gift):
        answer(run(f"payments reverse {mistake['id']} --reason Mistyped"))
        assert "already reversed" in said(run(f"payments reverse {mistake['id']} --reason Mistyped"), 1)
    answer(run("tenants credit Acme 14.25 --reference wire"))
    listed = answer(run("payments list --tenant Acme --kind credit"))
    assert [one["amount"] for one in listed] == ["14.25", "-1425", "1425"]
    assert answer(run("payments list --month 2001-01")) == []
    owed = answer(run("tenants owed Acme"))
    assert (owed["total"], owed["currency"]) == ("-14.25", "USD")
