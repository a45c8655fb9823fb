from saltgate.admin_ui.tables import labelled


def test_each_cell_with_content_is_labelled_by_its_own_column():
    rows = (
        '<tbody><tr><th scope="row">a</th><td colspan="2">b</td><td class="num">1</td><td>Edit</td></tr>'
        "<tr><th>&lt;td&gt;</th><td> </td><td>c</td><td>2</td></tr></tbody>"
    )
    assert labelled(rows, ["Name", "Plan", '"Key"', "#Cost", "!Actions"]) == (
        '<tbody><tr><th scope="row">a</th><td colspan="2">b</td><td class="num" data-label="Cost">1</td>'
        '<td>Edit</td></tr><tr><th>&lt;td&gt;</th><td></td><td data-label="&#34;Key&#34;">c</td>'
        '<td data-label="Cost">2</td></tr></tbody>'
    )
