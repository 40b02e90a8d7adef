#!/usr/bin/env python3
"""Captures the README screenshot from the `tvm-npu explain --html` page of the bundled model."""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

import tvm_npu

CHECKOUT = Path(__file__).parents[1]
HIDDEN_SELECTORS = "section:nth-of-type(2) > svg, section:nth-of-type(3) > .rows, section:nth-of-type(n + 4)"


def main() -> None:
    explanation = tvm_npu.explain(CHECKOUT / "examples/shapes/shapes.tflite", "ethos-u55-128", sram_budget="12KiB")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1040, "height": 600}, device_scale_factor=1.5, offline=True)
        page.set_content(explanation.render_html())
        page.add_style_tag(content=f"{HIDDEN_SELECTORS} {{ display: none !important }}")
        page.screenshot(path=CHECKOUT / "docs/images/explain.png", full_page=True)


if __name__ == "__main__":
    main()
