from tests.support.console import invite, new_user
from tests.support.margins import serve_with_past_usage
from tests.support.server import MODEL

DAY = "from=2025-03-01&through=2025-03-01"


def test_an_operator_adds_a_cost_and_sees_the_margin(tmp_path, upstream, new_tab):
    with serve_with_past_usage(tmp_path, upstream) as server:
        tab = new_tab(server)
        tab.join(invite(server)["link"])
        tab.open(f"/margins?{DAY}")
        assert tab.rows("Margins")[0] == [MODEL, "10000000", "18"]
        tab.follow(f"Add cost of {server.member}")
        tab.type("For an hour", "0.5")
        tab.page.get_by_label("Starts").fill("2025-03-01T00:00")
        tab.follow("Add cost")
        assert tab.rows("Costs") == [[server.member, "0.5"]]

        tab.open(f"/margins?{DAY}&group_by=tenant")
        assert [tab.figure(one) for one in ("Revenue", "Cost", "Margin", "Idle cost")] == [
            "18",
            "12",
            "6",
            "11.875",
        ]
        assert [(row[0], row[-1]) for row in tab.rows("Margins")] == [
            ("Acme", "17.875"),
            ("Idle time", "-11.875"),
            ("Total in USD", "6"),
        ]
        assert tab.faults() == []
        tab.follow("Acme", MODEL)
        assert tab.rows("Margins")[0][:3] == [server.member, "10000000", "18"]
        tab.follow("Revenue")
        assert "/usage?tenant_id=" in tab.page.url
        assert tab.page.get_by_label("From").input_value() == "2025-03-01"

        tab.open(f"/margins/break-even?{DAY}&model={MODEL}")
        tab.type("Input", "0.5")
        tab.type("Output", "2")
        tab.follow("Compare")
        # 10M tokens in 12 hours. They earned 1.8 a million, and would have cost 0.8.
        assert tab.rows(f"Break-even of {MODEL}") == [[server.member, "833333", "277778", "0.8", "625000"]]
        assert tab.faults() == []

        owner, cost = new_user(server), server.admin("GET", "/costs").json()["data"][0]["id"]
        for path, mistake in {
            "/margins?exchange=euro": "takes rates such as",
            "/margins/break-even?per_hour=1": "Choose the model",
            f"/margins/break-even?model={MODEL}&per_million.input=1": "“Output” is needed",
        }.items():
            assert mistake in owner.get(path).text
        assert "Ended" in owner.do(f"/margins/costs/{cost}/end", at="2025-03-02 00:00").text
        assert "nothing was changed" in owner.submit(f"/margins/costs/{cost}/end").text
        assert "In force" in owner.do(f"/margins/costs/{cost}/cancel-end").text
        assert "Withdrawn: 0.50 USD an hour" in owner.do(f"/margins/costs/{cost}/withdraw").text
        assert "withdrawn already" in owner.do(f"/margins/costs/{cost}/withdraw").text
        portal = new_user(server, tenant_id=server.new_tenant().id)
        assert {portal.get(f"/margins{page}").status for page in ("", "/costs", "/break-even")} == {403}
