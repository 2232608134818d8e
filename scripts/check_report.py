"""Open reports in headless Chromium as local files, wide and narrow, and save screenshots.

It fails on any request, console message or script, and on a page wider than its window. It needs
`pip install playwright`, and `chromium` on PATH.
"""

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

VIEWS = {"wide": (1200, "light"), "narrow": (375, "light"), "dark": (1200, "dark")}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def faults(browser, report, view, screenshots):
    (width, scheme), address, found = VIEWS[view], report.resolve().as_uri(), []
    page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme, offline=True)
    page.on("request", lambda request: request.url == address or found.append(f"request for {request.url}"))
    page.on("console", lambda message: found.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: found.append(f"error: {error}"))
    page.goto(address, wait_until="networkidle")
    if screenshots:
        page.screenshot(path=screenshots / f"{report.stem}-{view}.png", full_page=True)
    page.locator("details").evaluate_all("all => all.forEach(x => x.open = true)")
    if count := page.locator("script, iframe, object, embed, img").count():
        found.append(f"{count} elements that run or load something")
    if (spill := page.evaluate("document.documentElement.scrollWidth") - width) > 0:
        found.append(f"{spill} pixels wider than the window")
    page.close()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    parser.add_argument("--chromium", default=shutil.which("chromium") or shutil.which("google-chrome"))
    options, failed = parser.parse_args(), False
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=options.chromium, args=QUIET)
        for report in options.reports:
            for view in VIEWS:
                found = faults(browser, report, view, options.screenshots)
                print(f"{report}, {view}: {'; '.join(found) or 'no request, no console message, no overflow'}")
                failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
