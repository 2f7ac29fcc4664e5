"""Draw docs/wandb.png from the two figures that an offline run has logged last.

pip install plotly
python docs/draw_wandb_charts.py runs/demo
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright
from plotly.offline import get_plotlyjs

if __name__ == "__main__":
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 860, "height": 620}, device_scale_factor=1.5)
        page.set_content("<body style='margin: 10px'></body>")
        page.add_script_tag(content=get_plotlyjs())
        for name in ("overall", "dimensions"):
            files = Path(sys.argv[1]).glob(
                f"wandb/offline-run-*/files/media/plotly/curves/{name}_*"
            )
            page.evaluate(
                """figure => {
                    const panel = document.body.appendChild(document.createElement("div"));
                    panel.style.height = "300px";
                    return Plotly.newPlot(panel, JSON.parse(figure)).then(() => null);
                }""",
                max(files, key=lambda file: file.stat().st_mtime).read_text(),
            )
        page.screenshot(path=Path(__file__).with_name("wandb.png"))
