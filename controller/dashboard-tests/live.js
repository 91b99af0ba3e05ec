// Tests the dashboard end to end against a running cluster, and scales that cluster to four hosts.
//
// Environment variables:
//   ADMIN       The admin URL of a settled cluster of three hosts in three zones.
//   SCREENSHOT  Optional. The path at which to save a screenshot.

const assert = require("node:assert/strict");
const { clickButton, launchBrowser, openMonitoredPage, submitDialog, waitForVisible } = require("./browser");

async function submitSuccessfully(page, submitLabel) {
  const { ok, text } = await submitDialog(page, submitLabel);
  assert(ok, text);
}

async function waitUntilHealthy(page, expectedHostCount) {
  await page.waitForFunction(
    (hostCount) =>
      document.querySelector(".summary-banner.ok") &&
      document.querySelectorAll(".host-card").length === hostCount &&
      document.querySelectorAll(".host-card.ok").length === hostCount,
    expectedHostCount,
  );
  await waitForVisible(page, ".summary-banner", "No problems.");
  assert.equal(await page.locator(".zones > section").count(), 3);
  await waitForVisible(page, ".host-card .master");
}

function getHostIds(page) {
  return page.locator(".host-card .link").allTextContents();
}

async function enterAndEndMaintenance(page) {
  await clickButton(page, "Enter maintenance…");
  await submitSuccessfully(page, "Enter maintenance");
  await waitForVisible(page, "#header-status", "Maintenance");
  await waitForVisible(page, "#timeline", "maintenance mode begins");

  await clickButton(page, "End maintenance…");
  await submitSuccessfully(page, "End maintenance");
  await waitForVisible(page, "#timeline", "maintenance mode ends");
}

async function drainAndUndrainHost(page, hostId) {
  await clickButton(page.locator("#hosts"), hostId);
  await clickButton(page, "Drain…");
  await submitSuccessfully(page, "Drain");

  await clickButton(page, "Undrain…");
  await submitSuccessfully(page, "Undrain");
  await waitForVisible(page, "#host-dialog header", "live");
  await clickButton(page.locator("#host-dialog"), "Close");
}

async function scaleCluster(page, hostCount) {
  await clickButton(page, "Scale…");
  await page.getByLabel("Desired hosts").fill(String(hostCount));
  await submitSuccessfully(page, "Scale");
}

async function runScenario(page) {
  await waitUntilHealthy(page, 3);
  const initialHostIds = await getHostIds(page);
  const drainedHostId = initialHostIds[0];

  await enterAndEndMaintenance(page);
  await drainAndUndrainHost(page, drainedHostId);
  await waitUntilHealthy(page, 3);

  await scaleCluster(page, 4);
  await waitUntilHealthy(page, 4);
  const finalHostIds = await getHostIds(page);
  const addedHostId = finalHostIds.find((hostId) => !initialHostIds.includes(hostId));
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT, fullPage: true });

  const toggleButton = page.locator("#timeline .list-toggle");
  if (await toggleButton.isVisible()) await toggleButton.click();
  await waitForVisible(page, "#timeline", drainedHostId);
  await waitForVisible(page, "#timeline", addedHostId);
}

async function main() {
  const { origin } = new URL(process.env.ADMIN);
  const browser = await launchBrowser();
  try {
    const { page, pageErrors } = await openMonitoredPage(browser, origin);
    await page.goto(origin);
    try {
      await runScenario(page);
    } catch (error) {
      console.error("Page text:", await page.locator("body").innerText());
      console.error("Page errors:", pageErrors);
      throw error;
    }
    assert.deepEqual(pageErrors, []);
  } finally {
    await browser.close();
  }
}

// The exit code defaults to failure, because Node exits with 0 if the event loop empties while `main` is still pending.
process.exitCode = 1;
main().then(() => process.exit(0));
