"""The system's browsers, headless: Chromium under Playwright, and Firefox under Selenium."""

import os
import tempfile
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require

# Without these it calls Google's servers at every start.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]
# Beyond those that geckodriver sets in the fresh profile. With no DNS it can reach no outside host.
_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "toolkit.telemetry.enabled": False,
}

expect.set_options(timeout=30_000)  # generous, and measures nothing


@contextmanager
def chromium():
    path = require("chromium")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def firefox(preferences=()):
    """Playwright can drive only its own build of Firefox."""
    from selenium import webdriver

    options = webdriver.FirefoxOptions()
    options.binary_location = require("firefox-esr")
    options.add_argument("-headless")
    for name, value in (_PREFERENCES | dict(preferences)).items():
        options.set_preference(name, value)
    with tempfile.TemporaryDirectory() as home:
        env = {"HOME": home, "PATH": os.environ["PATH"], "MOZ_CRASHREPORTER_DISABLE": "1"}
        # Given a driver, Selenium neither downloads one nor sends statistics.
        service = webdriver.FirefoxService(require("geckodriver"), env=env)
        with webdriver.Firefox(options, service) as driver:
            yield driver
