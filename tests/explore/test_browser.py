"""The page in a real browser."""

import itertools

import pytest
from playwright.sync_api import expect

import tvm_npu
from tests.explore.samples import NAMES, make_special_names_model
from tests.models import build_model
from tests.samples import make_cpu_fallback_model, save_model
from tvm_npu.cli.main import main

BOUNDING_BOXES_SCRIPT = """found => found.map(element => {
    const box = element.getBoundingClientRect();
    return [box.top, box.bottom, box.left, box.right, element.textContent];
})"""


def find_overlapping_elements(page, selector):
    boxes = sorted(page.eval_on_selector_all(selector, BOUNDING_BOXES_SCRIPT))
    assert boxes
    return [
        (first[4], second[4])
        for index, first in enumerate(boxes)
        for second in itertools.takewhile(lambda box: box[0] < first[1] - 1, boxes[index + 1 :])  # noqa: B023
        if second[2] < first[3] - 1 and first[2] < second[3] - 1
    ]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_selecting_cpu_operator_shows_fallback_reason(open_page, tmp_path, theme):
    assert (
        main(["explain", str(save_model(tmp_path, make_cpu_fallback_model())), "--html", str(tmp_path / "out.html")])
        == 0
    )
    page = open_page((tmp_path / "out.html").read_text(encoding="utf-8"), theme)
    panel = page.locator(".panel:visible")
    assert panel.count() == 0
    page.locator(".node.cpu > label", has_text="sin").click()
    assert "type float32; on the NPU, tensors are integers" in panel.inner_text()
    assert "Quantize the model" in panel.inner_text()
    page.locator(".node.npu > label").first.click()
    assert "scale 0.1, zero point 3" in panel.inner_text()
    page.locator(".chips label", has_text="arg_max").click()
    assert "arg_max" in panel.locator(".title").inner_text()
    expect(page.locator(".node:has(:checked)")).to_be_in_viewport()
    text_colour = page.locator("svg text").first.evaluate("text => getComputedStyle(text).fill")
    assert text_colour == page.evaluate("getComputedStyle(document.body).color")


def test_tensor_names_are_escaped(open_page):
    explanation = build_model(make_special_names_model()).explain("<b>title</b>")
    page = open_page(explanation.render_html())
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    assert page.title().startswith("<b>title</b>")
    shown = [*NAMES[:-1], r"a\x1b[31m\x00\u202eb"]
    assert set(shown) <= set(page.locator(".panel > p").all_text_contents())
    assert any(NAMES[0] in tip for tip in page.locator(".tip title").all_text_contents())
    assert all(name in repr(explanation.operators) for name in shown[1:])
    assert "\x1b" not in repr(explanation) + explanation.format_disassembly()


def test_labels_do_not_overlap(open_page, min_sram_build, default_build):
    for built in (min_sram_build, default_build):
        page = open_page(built.explain().render_html())
        assert not find_overlapping_elements(page, "svg text")
        assert not find_overlapping_elements(page, ".node > label")


@pytest.mark.parametrize("name", ["kws_ref_model", "kws_lstm_unrolled"])
def test_public_model_page_is_legible_and_searchable(open_page, corpus, name):
    """Of the public models, kws_lstm_unrolled has the most operators."""
    explanation = tvm_npu.explain(corpus / "models" / f"{name}.tflite")
    html, last = explanation.render_html(), explanation.operators[-1]
    assert len(html.encode()) < 5_000_000
    page = open_page(html)
    assert not find_overlapping_elements(page, "svg text")
    assert not find_overlapping_elements(page, ".node > label")
    page.locator("button[value=fit]").click()
    assert find_selected_layer(page, f"#{last['number']} {last['name']}") == last["name"]


def find_selected_layer(page, query):
    page.locator("input[type=search]").fill(query)
    expect(page.locator(".node:has(:checked) > label")).to_be_in_viewport()
    return page.locator(".panel:visible > p").inner_text()


def test_graph_search_and_zoom(open_page, default_build):
    page = open_page(default_build.explain().render_html())
    assert find_selected_layer(page, "LOGITS") == find_selected_layer(page, "fully_conn 1x4") == "logits"
    assert find_selected_layer(page, "#1") == "stem"
    assert find_selected_layer(page, "residual") == "residual/sums"
    page.locator("input[type=search]").press("Enter")
    assert (page.locator(".panel:visible > p").inner_text(), page.get_by_role("status").inner_text()) == (
        "residual",
        "2 of 2",
    )
    page.locator("input[type=search]").fill("absent")
    assert page.get_by_role("status").inner_text() == "no match"
    node, panel = page.locator(".node").first, page.locator(".panel:visible")
    node_width, panel_box = node.bounding_box()["width"], panel.bounding_box()
    page.get_by_label("Zoom in").click()
    assert node.bounding_box()["width"] == pytest.approx(1.25 * node_width)
    assert panel.bounding_box()["width"] == pytest.approx(panel_box["width"])
    page.get_by_label("Fit the graph").click()
    assert page.locator(".scroll").evaluate("frame => frame.scrollHeight - frame.clientHeight") <= 1
