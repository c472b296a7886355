"""Headless Chromium, for the tests of pages."""

import io
import os

import numpy as np
from external_programs import require_programs
from PIL import Image
from selenium import webdriver

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Browser(webdriver.Chrome):
    def __init__(self):
        program, driver = require_programs("chromium", "chromedriver")
        options = webdriver.ChromeOptions()
        options.binary_location = program
        options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        for flag in FLAGS + ["--no-sandbox"] * as_root:
            options.add_argument(flag)
        super().__init__(options, webdriver.ChromeService(driver))

    def open(self, path, *, width=1200, height=1500, scripts=True):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
        self.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.get(path.as_uri())
        assert self.get_log("browser") == []

    def find_one(self, selector):
        return self.find_element("css selector", selector)

    def find_all(self, selector):
        return self.find_elements("css selector", selector)

    def select_option(self, button):
        self.find_one(f"label[for={button}]").click()

    def click_at(self, element, xy):
        """Click at `xy` from the element's top left corner, without WebDriver's rounding to whole pixels."""
        script = "arguments[0].scrollIntoView({block: 'center'}); return arguments[0].getBoundingClientRect()"
        box = self.execute_script(script, element)
        event = {"x": box["x"] + xy[0], "y": box["y"] + xy[1], "button": "left", "clickCount": 1}
        for kind in ("mousePressed", "mouseReleased"):
            self.execute_cdp_cmd("Input.dispatchMouseEvent", event | {"type": kind})

    def copy_text(self, selector):
        """Click a button that copies, and return the clipboard's text."""
        permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        self.execute_cdp_cmd("Browser.grantPermissions", {"permissions": permissions})
        self.find_one(selector).click()
        return self.execute_script("return navigator.clipboard.readText()")

    def capture_pixels(self, selector):
        """An element as it is drawn: (rows, columns, RGB)."""
        return np.asarray(Image.open(io.BytesIO(self.find_one(selector).screenshot_as_png)).convert("RGB"), float)

    def has_horizontal_scroll(self):
        return self.execute_script("const e = document.documentElement; return e.scrollWidth > e.clientWidth")
