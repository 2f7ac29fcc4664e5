"""Results to report on, and questions to ask of a page in the browser."""

import html
import json
import re
from urllib.parse import unquote

from tests.support.data import write_json, write_video

REASON = (
    "In frames 12 to 18 the operator's right hand lifts the micropipette, but its tip never "
    "enters the bottle, and the level of the liquid does not change."
)


def write_long_results(folder, official, models):
    """Verdicts with written reasons, and videos, on the official tasks. Returns report's words."""
    for number, model in enumerate(models):
        for checklist in official.glob("checklists/*_qa.json"):
            task = checklist.name.removesuffix("_qa.json")
            answers = [
                {"qa_id": item["qa_id"], "verdict": verdict, "rationale": REASON}
                for index, item in enumerate(json.loads(checklist.read_bytes())["items"])
                for verdict in ["yes" if (index + number) % 9 else "unjudgeable"]
            ]
            saved = {"task_id": task, "judge_model": "gpt-5.6-sol", "qa_results": answers}
            write_json(folder / "judged" / model / f"{task}.json", saved)
            write_video(folder / "outputs" / model / task / "video.mp4", frames=4 + number)
    return [folder / "judged", "--data", official, "--videos", folder / "outputs"]


def text_of(page):
    body = page.read_text().split("<body>")[1].split("<script>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def linked_videos(page):
    links = re.findall(r'<video src="([^"]*)"', page.read_text())
    return {page.parent / unquote(link) for link in links}


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def rows(page):
    """The texts of the cells of each row that the page's list shows. The first is only the id."""
    return page.evaluate(
        """[...document.querySelectorAll("#list > tbody:not([hidden]) > tr:first-child")].map(
            row => [...row.cells].map(cell => (cell.firstElementChild ?? cell).textContent))"""
    )


def sort_by(page, heading):
    page.locator("#list > thead").get_by_role("button", name=heading).click()


def open_row(page, text):
    entry = page.locator("#list > tbody:not([hidden])", has_text=text).first
    entry.get_by_role("button").first.click()
    return entry


def legend_at(chart, share):
    """Point at a share of a chart's width, and return the lines of its legend."""
    area = chart.locator(".u-over")
    area.hover(position={"x": 2 + share * (area.bounding_box()["width"] - 4), "y": 50})
    next_frames(chart.page)
    return [" ".join(text.split()) for text in chart.locator("tr:visible").all_inner_texts()]


def play_all(page):
    for button in page.locator("#list [aria-expanded=false]").element_handles():
        button.click()
        for video in page.locator("#list video").element_handles():
            video.scroll_into_view_if_needed()
            page.wait_for_function("video => video.currentTime > 0", arg=video)
        button.click()
    for video in page.locator("video").element_handles():
        video.scroll_into_view_if_needed()
        page.wait_for_function("video => video.currentTime > 0", arg=video)


def next_frames(page):
    """Wait until the browser has laid the page out, and has told its observers."""
    for _ in range(3):
        page.evaluate("new Promise(requestAnimationFrame)")


def is_in_view(element):
    """Whether the element lies within the window, with nothing over its centre."""
    return element.evaluate(
        """element => {
            const box = element.getBoundingClientRect();
            const seen = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
            return box.top >= 0 && box.bottom <= innerHeight + 1 && element.contains(seen);
        }"""
    )


def broken_words(page):
    """The words in the tables of scores that are split over two lines. A long name may be."""
    return page.evaluate(
        """[...document.querySelectorAll(".tables :is(th, td), #list > thead button")]
            .flatMap(({ firstChild: text }) =>
            [...(text?.data ?? "").matchAll(/\\b[A-Za-z]+\\b/g)].filter(word => {
                const range = new Range();
                range.setStart(text, word.index);
                range.setEnd(text, word.index + word[0].length);
                return range.getClientRects().length > 1;
            }).map(word => word[0]))"""
    )


def cut_off(page):
    """The text of each cell or caption that is too wide for its box, or for the window."""
    page.add_style_tag(content="#list > tbody { content-visibility: visible }")
    return page.evaluate(
        """[...document.querySelectorAll("th, td, caption, figure, dd, .headline, label")]
            .filter(e => e.getBoundingClientRect().right > innerWidth
                || e.scrollWidth > e.clientWidth + 1)
            .map(e => e.textContent)"""
    )
