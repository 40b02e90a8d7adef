import runpy

from tests.samples import CHECKOUT


def test_operators_page_is_up_to_date():
    script = runpy.run_path(str(CHECKOUT / "scripts" / "operators_doc.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render_page"](), "run scripts/operators_doc.py"
