// Playwright helpers that drive the dashboard in Chromium.

const fs = require("node:fs");
const path = require("node:path");
const { chromium } = require("playwright-core");

const DEFAULT_TIMEOUT_MILLIS = 120_000;
const CHROMIUM_FLAGS = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
];

function launchBrowser() {
  const directories = process.env.PATH.split(path.delimiter);
  const candidatePaths = directories.map((directory) => path.join(directory, "chromium"));
  const executablePath = candidatePaths.find((candidatePath) => fs.existsSync(candidatePath));
  if (!executablePath) throw new Error("chromium is not on PATH: install it, and run under scripts/with-tools");
  return chromium.launch({ executablePath, args: CHROMIUM_FLAGS });
}

/** Opens a page, and collects its uncaught exceptions, console errors and requests outside `origin` in `pageErrors`. */
async function openMonitoredPage(browser, origin, pageOptions) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...pageOptions });
  page.setDefaultTimeout(DEFAULT_TIMEOUT_MILLIS);

  const pageErrors = [];
  page.on("pageerror", (error) => pageErrors.push(error.stack));
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== origin) pageErrors.push(request.url());
  });
  page.on("console", (message) => {
    // Chromium logs an error for every failed API request, even if the page handles the failure.
    const { url } = message.location();
    const isApiRequest = url.startsWith(`${origin}/v1/`);
    if (message.type() === "error" && !isApiRequest) pageErrors.push(`${message.text()} ${url}`);
  });
  return { page, pageErrors };
}

/** Clicks the button whose accessible name is `name`, within the page or locator `scope`. */
function clickButton(scope, name) {
  return scope.getByRole("button", { name, exact: true }).click();
}

/** Waits until an element that matches `selector`, and contains `expectedText` if given, is visible. */
function waitForVisible(page, selector, expectedText) {
  return page.locator(selector, { hasText: expectedText }).first().waitFor();
}

/** Submits the open confirmation dialog and closes it. Returns whether the request succeeded, and the result text. */
async function submitDialog(page, submitLabel) {
  const dialog = page.locator("#confirm-dialog");
  await clickButton(dialog, submitLabel);

  const resultNotice = dialog.locator(".notice:is(.ok, .critical)");
  const result = await resultNotice.evaluate((element) => ({
    ok: element.classList.contains("ok"),
    text: element.textContent,
  }));
  await clickButton(dialog, "Close");
  return result;
}

module.exports = { clickButton, launchBrowser, openMonitoredPage, submitDialog, waitForVisible };
