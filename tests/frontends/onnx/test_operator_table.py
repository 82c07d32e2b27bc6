from scripts.operator_table import PAGE, operators


def test_the_page_lists_every_operator_with_its_opsets():
    listed = {}
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[2:]:
        domain, _, _, _, *rows = section.splitlines()
        for row in rows:
            name, opsets = row.strip("| ").split(" | ")[:2]
            listed["" if domain == "ai.onnx" else domain, name] = opsets
    assert listed == operators(), "run `python scripts/operator_table.py`"
