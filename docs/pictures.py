"""Makes the guides' screenshots by running their code, and the GIF in a real JupyterLab."""

from __future__ import annotations

import io
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import guides
import hosts
from PIL import Image
from playwright.sync_api import sync_playwright

ROOT = Path(__file__).resolve().parents[1]
PICTURES = ROOT / "docs/pictures"
# For a guide: the page that it writes, what to click there, and what to take.
SHOTS = {
    "healthy": ("run.html", ".rv-tabs [value=access]", ".recviz"),
    "what-broke": ("run.html", ".rv-finding", ".recviz"),
    "worth": ("worth.html", "h1", ".js-plotly-plot"),
    "table-size": ("run.html", ".rv-tabs [value=sizing]", ".recviz"),
}
# A product's number changes at step 200. Each stretch of training waits for its file.
TRAINING = f"""
import pathlib, sys, time
sys.path.insert(0, {str(ROOT / "notebooks")!r})
import grocery, numpy as np, polars as pl, torch
from grocery_model import Recommender
from recviz.sparse import dedup, to_kjt
%load_ext recviz
data = grocery.load(households=800)
model = Recommender(data.rows)
optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=0.1, fused=True)
renumbered = pl.Series(np.random.RandomState(0).permutation(data.rows["product"]), dtype=pl.Int32)
%recviz model --labels data.labels
for step, batch in enumerate(data.train.batches(2048)):
    while not pathlib.Path(str(step // 40)).exists():
        time.sleep(0.02)
    if step >= 200:
        batch = batch.with_columns(product=pl.lit(renumbered).gather("product"))
    logits, labels = model(dedup(to_kjt(batch, grocery.FEATURES))), batch["label"].to_torch()
    optimizer.zero_grad()
    torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
    optimizer.step()
"""
TOUR = (".rv-finding", *(f".rv-tabs [value={tab}]" for tab in ("strides", "drift", "health")))


def screenshots(browser: Any) -> None:
    for name, (file, clicked, taken) in SHOTS.items():
        with TemporaryDirectory() as folder:
            guides.outputs(ROOT / f"docs/guides/{name}.md", Path(folder))
            page = hosts.Page(browser, Path(folder, file).as_uri(), "", (980, 900)).page
            page.locator(clicked).first.click()
            page.mouse.move(0, 0)
            page.wait_for_timeout(2000)
            page.locator(taken).screenshot(path=PICTURES / f"{name}.png")


def animation(browser: Any, folder: Path) -> None:
    with hosts.jupyter(browser, folder) as open_notebook:
        lab, frames = open_notebook("training", TRAINING, size=(1240, 1700)), []
        page = lab.page

        def take(shown_for: int) -> None:
            page.mouse.move(0, 0)
            page.wait_for_timeout(1500)
            frames.append((Image.open(io.BytesIO(page.locator(".recviz").screenshot())), shown_for))

        lab.run(0)
        for stretch in range(8):
            (folder / str(stretch)).touch()
            page.get_by_text(f"{40 * stretch + 40} steps").first.wait_for()
            page.locator(".rv-controls select").select_option("product")
            take(600)
        for selector in TOUR:
            page.locator(selector).first.click()
            take(2200)
    size = frames[0][0].width, frames[-len(TOUR)][0].height
    padded = [Image.new("RGB", size, "white") for _ in frames]
    for whole, (frame, _) in zip(padded, frames, strict=True):
        whole.paste(frame)
    times = [time for _, time in frames]
    padded[0].save(
        PICTURES / "dashboard.gif", save_all=True, append_images=padded[1:], duration=times, loop=0
    )


if __name__ == "__main__":
    with sync_playwright() as playwright, hosts.launch(playwright) as chromium:
        screenshots(chromium)
        with TemporaryDirectory() as scratch:
            animation(chromium, Path(scratch))
