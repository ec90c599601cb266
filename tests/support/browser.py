"""Chromium, which can reach nothing but files and loopback."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright

from tests.support.tiers import refuse_if_quick

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@dataclass
class Tab:
    page: Page
    requests: list = field(default_factory=list)
    errors: list = field(default_factory=list)


@contextmanager
def open_tab(width=1280, height=900, **options):
    refuse_if_quick("a browser")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[ONLY_LOOPBACK, "--no-proxy-server"])
        tab = Tab(browser.new_page(viewport={"width": width, "height": height}, **options))
        tab.page.set_default_timeout(60_000)
        tab.page.on("request", lambda request: tab.requests.append(request.url))
        tab.page.on("console", lambda message: message.type == "error" and tab.errors.append(message.text))
        tab.page.on("pageerror", lambda error: tab.errors.append(str(error)))
        tab.page.on("dialog", lambda dialog: (tab.errors.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        try:
            yield tab
        finally:
            browser.close()
